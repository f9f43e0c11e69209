"""Matmul on 16-bit integers, whose sums are the same in any order and on any processor."""
