"""Completions, chats and /inference/v1/generate, which share their fields and their envelope."""
