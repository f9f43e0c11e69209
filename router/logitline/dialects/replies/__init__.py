"""Pieces of replies that several dialects have."""
