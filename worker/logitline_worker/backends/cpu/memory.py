"""Aligned, lazily touched memory, and its addresses."""

import math
import mmap
import sys
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from logitline_protocol.engine import LoadError

CACHE_LINE = 64  # one vector. Where lines are longer, some prefetches are idle.
_ARENA_BYTES = 64 << 20
# macOS takes DONTNEED as a hint about speed, and keeps the contents.
_UNNEEDED = mmap.MADV_FREE if sys.platform == "darwin" else mmap.MADV_DONTNEED


def reserve(size: int, *, huge: bool) -> mmap.mmap:
    """Zeros that take up memory only once they are written. Huge pages suit what is streamed."""
    try:
        block = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise LoadError(
            f"cannot reserve {size >> 20} MiB more memory: raise its limit (ulimit -d, ulimit -v), "
            "or lower --kv-tokens and --context"
        ) from None
    if huge and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a kernel may be built without them
            block.madvise(mmap.MADV_HUGEPAGE)
    return block


def release(block: mmap.mmap, start: int, end: int) -> None:
    """Return the memory between two offsets to the system, until it is written again."""
    start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if start < end:
        block.madvise(_UNNEEDED, start, end - start)


def allocate(shape: tuple[int, ...], dtype: DTypeLike, *, huge: bool = False) -> NDArray[Any]:
    count = math.prod(shape)
    block = reserve(count * np.dtype(dtype).itemsize, huge=huge)
    return np.frombuffer(block, dtype, count).reshape(shape)


def address(array: NDArray[Any]) -> int:
    return array.ctypes.data


class Arena:
    """Lays arrays end to end, so that those smaller than a huge page still get some."""

    def __init__(self) -> None:
        self._rest = np.empty(0, np.uint8)

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._rest):
            self._rest = allocate((max(size, _ARENA_BYTES),), np.uint8, huge=True)
        taken, self._rest = self._rest[:size], self._rest[size + -size % CACHE_LINE :]
        return taken.view(dtype).reshape(shape)
