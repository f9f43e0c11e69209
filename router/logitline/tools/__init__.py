"""Clients of a server: the work behind `logitline bench`, `verify` and `score`."""
