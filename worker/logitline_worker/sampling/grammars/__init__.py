"""Structured output: llguidance, in processes of its own, says which tokens may follow the output so far.

`pool` and `tasks` run in the worker. `process`, and all that it imports, runs outside and loads no torch.
"""
