"""What a trainer needs in its own process to use a server. Nothing else in the router imports this."""
