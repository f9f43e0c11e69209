"""Progress as plain lines on stderr, which read well in a log and when several workers share a terminal."""

import sys
import time
from collections.abc import Iterator

_SECONDS_BETWEEN_LINES = 2


def report(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def track(count: int, what: str) -> Iterator[int]:
    """range(count), saying now and then how far it is."""
    due = 0.0
    for index in range(count):
        if time.monotonic() >= due:
            report(f"{what}: {100 * index // count}%")
            due = time.monotonic() + _SECONDS_BETWEEN_LINES
        yield index
    report(f"{what}: done")
