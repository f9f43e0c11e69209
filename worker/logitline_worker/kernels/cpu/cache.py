"""Where the CPU keeps keys, values and stashed states, all in float32."""

import math
from collections.abc import Sequence

import numpy as np

from logitline_worker.kernels.cpu.memory import allocate
from logitline_worker.kernels.cpu.tile import PANEL
from logitline_worker.kernels.interface import CacheShape
from logitline_worker.scheduling.pages import PAGE_SIZE, PageCopy


def _layouts(shape: CacheShape, pages: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    padded = shape.head_size + -shape.head_size % PANEL
    kv = (shape.layers, pages, shape.kv_heads, 2, padded * PAGE_SIZE)
    return kv, (pages, PAGE_SIZE, shape.hidden_size + shape.heads * shape.head_size)


def page_bytes(shape: CacheShape) -> int:
    return 4 * sum(map(math.prod, _layouts(shape, 1)))


class CpuCache:
    """Within a page, keys are [dimension, position] and values [panel of 32 dimensions, position, 32].

    Both are then panels like a weight matrix's, and attention is two calls of the same micro-kernel.
    """

    def __init__(self, shape: CacheShape, pages: int) -> None:
        self.shape = shape
        self.kv, self.stash = (allocate(layout, np.float32, huge=True) for layout in _layouts(shape, pages))

    def copy(self, copies: Sequence[PageCopy]) -> None:
        for source, target, positions in copies:
            # Layer by layer, numpy can see that the two do not overlap and needs no temporary.
            for layer in self.kv:
                layer[target] = layer[source]
            self.stash[target, :positions] = self.stash[source, :positions]
