"""Where the GPU keeps keys, values and stashed states. Only the residual stream is always float32."""

from collections.abc import Sequence

import torch

from logitline_worker.backends.interface import CacheShape, PageCopy
from logitline_worker.graph.state import PAGE_SIZE


class CudaCache:
    def __init__(self, shape: CacheShape, pages: int, dtype: torch.dtype, place: torch.device) -> None:
        self.shape = shape
        page = (shape.kv_heads, PAGE_SIZE, shape.head_size)
        self.kv = torch.empty(shape.layers, 2, pages, *page, dtype=dtype, device=place)
        self.residuals = torch.empty(pages, PAGE_SIZE, shape.hidden_size, dtype=torch.float32, device=place)
        self.queries = torch.empty(pages, PAGE_SIZE, shape.heads * shape.head_size, dtype=dtype, device=place)

    def copy(self, copies: Sequence[PageCopy]) -> None:
        for source, target, positions in copies:
            self.kv[:, :, target, :, :positions] = self.kv[:, :, source, :, :positions]
            for stash in self.residuals, self.queries:
                stash[target, :positions] = stash[source, :positions]

    def give_back(self, pages: range) -> None:
        """The cache keeps its memory, because captured graphs hold its addresses."""


def page_bytes(shape: CacheShape, dtype: torch.dtype) -> int:
    page = CudaCache(shape, 1, dtype, torch.device("meta"))
    return page.kv.nbytes + page.residuals.nbytes + page.queries.nbytes
