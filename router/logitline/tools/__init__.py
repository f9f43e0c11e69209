"""Clients of a server: the work behind `logitline bench`, `verify`, `score`, `compare` and `batch`."""
