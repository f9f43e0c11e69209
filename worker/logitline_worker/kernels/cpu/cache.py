"""Where the CPU keeps keys, values and stashed states, all in float32."""

import math
from collections.abc import Sequence

import numpy as np

from logitline_worker.kernels.cpu.memory import release, reserve
from logitline_worker.kernels.cpu.tile import PANEL
from logitline_worker.kernels.interface import CacheShape
from logitline_worker.scheduling.pages import PAGE_SIZE, PageCopy

_SPREAD_FLOATS = 1024


def _layouts(shape: CacheShape) -> tuple[tuple[int, ...], tuple[int, ...]]:
    padded = shape.head_size + -shape.head_size % PANEL
    kv = (shape.layers, shape.kv_heads, 2, padded * PAGE_SIZE)
    return kv, (PAGE_SIZE, shape.hidden_size + shape.heads * shape.head_size)


def page_bytes(shape: CacheShape) -> int:
    """An odd multiple of 4 KiB, so that one head's pages spread over all the sets of the L2 cache."""
    return 4 * _SPREAD_FLOATS * (math.ceil(sum(map(math.prod, _layouts(shape))) / _SPREAD_FLOATS) | 1)


class CpuCache:
    """A page holds all its layers together, so the pages in use are one run of memory.

    Within a page, keys are [dimension, position] and values [panel of 32 dimensions, position, 32].
    Both are then panels like a weight matrix's, and attention is two calls of the same micro-kernel.
    """

    def __init__(self, shape: CacheShape, pages: int) -> None:
        self.shape = shape
        self._block = reserve(pages * page_bytes(shape), huge=True)
        self._pages = np.frombuffer(self._block, np.float32).reshape(pages, -1)
        kv, stash = _layouts(shape)
        self.kv = self._pages[:, : math.prod(kv)].reshape(pages, *kv)
        self.stash = self._pages[:, -math.prod(stash) :].reshape(pages, *stash)
        self.page_stride = self._pages.shape[1]

    def copy(self, copies: Sequence[PageCopy]) -> None:
        for source, target, _ in copies:
            self._pages[target] = self._pages[source]

    def give_back(self, pages: range) -> None:
        size = page_bytes(self.shape)
        release(self._block, pages.start * size, pages.stop * size)
