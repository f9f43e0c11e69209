"""Keep Python's garbage collector out of the steps."""

import gc

# More than a step makes. Collections within steps would promote their short-lived objects, which brings on
# full collections, and those walk every running sequence's ids.
_YOUNG_OBJECTS = 50_000


def settle_collector() -> None:
    """Once the model is loaded. A full collection would otherwise walk all of torch and Numba too."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
