"""Each file here is found by registry.py, and offers its class as FAMILY."""
