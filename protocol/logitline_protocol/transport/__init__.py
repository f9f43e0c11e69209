"""What carries lines: links on the router's side, listeners on the engine's."""
