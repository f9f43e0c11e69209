"""What the commands that work through a data set share: its rows, and an output that can be resumed.

A command opens its input (`source`) and its output (`output`), skips the rows that are finished, and hands
the rest to `ordered`, while a `tally` counts them. `score/run.py` shows the whole of it.
"""
