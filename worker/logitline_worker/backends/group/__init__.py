"""Tensor parallelism: several processes, the ranks, that together are one back end with one device's bits."""
