"""What carries lines: the engine's listeners, and what they share with the router's end in links.py."""
