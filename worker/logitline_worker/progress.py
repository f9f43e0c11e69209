"""Progress as plain lines on stderr, which read well in a log and when several workers share a terminal."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS_BETWEEN_LINES = 2


def report(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextmanager
def tracking(what: str) -> Iterator[Callable[[float], None]]:
    """Gives the function that takes the share that is done, and says it now and then."""
    due = 0.0

    def advance(share: float) -> None:
        nonlocal due
        if time.monotonic() >= due:
            report(f"{what}: {int(100 * share)}%")
            due = time.monotonic() + _SECONDS_BETWEEN_LINES

    yield advance
    report(f"{what}: done")
