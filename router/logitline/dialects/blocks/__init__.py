"""Responses and Messages: each is a chat whose one reply is a list of blocks."""
