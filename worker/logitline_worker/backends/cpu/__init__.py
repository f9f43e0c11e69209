"""Numba kernels whose bits depend on neither the vector width, the tile shape nor the thread count."""
