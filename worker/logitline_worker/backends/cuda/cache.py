"""Where the GPU keeps keys, values and stashed values."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from logitline_worker.backends.cuda.passes import CudaLayout
from logitline_worker.backends.interface import PageCopy
from logitline_worker.backends.passes import Layout
from logitline_worker.graph.state import PAGE_SIZE, KeyValues


class CudaCache:
    def __init__(self, layout: Layout, pages: int, dtype: torch.dtype, place: torch.device) -> None:
        assert isinstance(layout, CudaLayout)
        self._states, empty = layout.paged, partial(torch.empty, device=place)
        heads, size = next(((state.heads, state.head_size) for state in layout.paged), (0, 0))
        self.kv = empty(len(layout.paged), 2, pages, heads, PAGE_SIZE, size, dtype=dtype)
        self.stashes = [
            empty(pages, PAGE_SIZE, width, dtype=kept_as)
            for width, kept_as in zip(layout.stashed, layout.stashed_types, strict=True)
        ]

    def __getitem__(self, state: KeyValues) -> Tensor:
        """[keys or values, page, head, position, dimension]"""
        return self.kv[self._states.index(state)]

    def copy(self, pages: Sequence[PageCopy], window_pages: Sequence[PageCopy] = ()) -> None:
        """There are no window pages: a sliding layer's keys and values stay with the others."""
        for source, target, positions in pages:
            self.kv[:, :, target, :, :positions] = self.kv[:, :, source, :, :positions]
            for stash in self.stashes:
                stash[target, :positions] = stash[source, :positions]

    def give_back(self, part: str, numbers: range) -> None:
        """The cache keeps its memory, because captured graphs hold its addresses."""


def page_bytes(layout: Layout, dtype: torch.dtype) -> int:
    page = CudaCache(layout, 1, dtype, torch.device("meta"))
    return sum(part.nbytes for part in (page.kv, *page.stashes))
