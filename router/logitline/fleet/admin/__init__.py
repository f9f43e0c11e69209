"""What changes every replica: weights, adapters and caches."""
