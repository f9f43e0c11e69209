"""What the router and the workers both read of a GGUF file."""
