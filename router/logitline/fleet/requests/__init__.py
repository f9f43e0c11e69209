"""A request from its admission to its end."""
