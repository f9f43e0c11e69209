"""Request fields that several dialects have, and what they become."""
