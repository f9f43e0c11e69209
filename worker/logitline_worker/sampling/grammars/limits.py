"""The bounds on a grammar. docs/grammars.md gives them to users."""

import resource
import signal
import sys
from contextlib import nullcontext, suppress

import psutil

# Limits on work decide the same on every machine. llguidance's other limits keep their defaults.
LONGEST_REGEX = 16384
# Its default is 200,000, which is meant for a lexer that other requests have warmed.
MASK_FUEL = 500_000

# llguidance counts only part of its work, so the system ends a process that passes one of these.
COMPILE_SECONDS = 3.0
MASK_SECONDS = 1.0
MEMORY_BYTES = 512 << 20
STACK_BYTES = 8 << 20


def allow_seconds(seconds: float) -> None:
    """The process is killed after so much more processor time. 0 lifts the limit."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def allow_bytes(kind: int, size: int) -> None:
    _, ceiling = resource.getrlimit(kind)
    # macOS refuses some limits. Those on time and work still hold there.
    with suppress(ValueError) if sys.platform == "darwin" else nullcontext():
        resource.setrlimit(kind, (size if ceiling == resource.RLIM_INFINITY else min(size, ceiling), ceiling))


def mapped_bytes() -> int:
    return int(psutil.Process().memory_info().vms)
