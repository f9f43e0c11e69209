"""Which positions to compute in a step, and in which pages. No weights, I/O or clock."""
