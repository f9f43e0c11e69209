"""The rows of one run, as the kernels read them."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from logitline_worker.backends.columns import Columns, Numbers
from logitline_worker.backends.cpu.kernel import job_type
from logitline_worker.backends.cpu.memory import address, allocate
from logitline_worker.backends.cpu.simd import LANES, Record, inline, int32s
from logitline_worker.backends.interface import Span
from logitline_worker.graph.state import PAGE_SIZE

ROW_GROUP = 8  # rows in one item of a row-wise kernel
ROW_BLOCK = 132  # most rows in one item of a matmul: their inputs should stay in the L2 cache

ROWS = job_type(
    # The numbers of rows and spans, and of items: of a row-wise kernel, a matmul's row blocks, and
    # attention's tiles, which are consecutive rows of one span.
    "count spans groups blocks tiles "
    # For each row. Its page table starts at that place of `tables`, and of `window_tables`.
    "tokens positions table_starts tables window_tables "
    # The first row of each tile and of each span, and then `count`. And each span's Carry.
    "tile_starts span_starts carries "
    # The rows that have adapters, in pieces. Each row has room for so many vectors of latents.
    "piece_count pieces latent_vectors latent_items latents"
)
PIECE = job_type("first count table")  # a group of rows, or fewer, and the table of their adapter


class Rows:
    """A ROWS record at a fixed address, refilled for each run."""

    def __init__(self, tile_rows: int) -> None:
        self.record = np.zeros(1, ROWS)
        self.copies = 1  # the most experts that a row goes to, with latents for each
        self._tile_rows = tile_rows
        self._arrays: tuple[Numbers, ...] = ()  # whose addresses the record holds
        self._pieces, self._latents = np.empty(0, PIECE), np.empty(0, np.float32)
        self.is_adapted = False

    def fill(self, spans: Sequence[Span]) -> None:
        columns = Columns(spans)
        count, tile_starts = len(columns.tokens), columns.tile_starts(self._tile_rows)
        sizes = (count, len(spans), -(-count // ROW_GROUP), -(-count // ROW_BLOCK), len(tile_starts) - 1)
        self._arrays = (
            *(columns.tokens, columns.positions, columns.table_starts, columns.tables),
            *(columns.window_tables(), tile_starts, columns.span_starts, columns.carries()),
        )
        self.is_adapted = any(columns.adapters)
        self.record[0] = (*sizes, *map(address, self._arrays), *self._cut_into_pieces(spans))

    def _cut_into_pieces(self, spans: Sequence[Span]) -> tuple[int, ...]:
        if not self.is_adapted:
            return 0, 0, 0, 0, 0
        pieces, end, vectors = [], 0, 0
        for adapter, run in groupby(spans, lambda span: span.adapter):
            start, end = end, end + sum(len(span.tokens) for span in run)
            if adapter:
                firsts = range(start, end, ROW_GROUP)
                pieces += [(first, min(ROW_GROUP, end - first), adapter.table) for first in firsts]
                vectors = max(vectors, adapter.vectors)
        self._pieces = np.array(pieces, PIECE)
        if (floats := end * self.copies * vectors * LANES) > len(self._latents):
            self._latents = allocate((floats,), np.float32)
        return len(pieces), address(self._pieces), vectors, len(pieces) * vectors, address(self._latents)


@inline
def rows_of_group(rows: Record, group: int) -> range:
    return range(group * ROW_GROUP, min((group + 1) * ROW_GROUP, rows.count))


@inline
def page_of(rows: Record, tables: int, row: int, position: int) -> int:
    """The page that holds `position` in the sequence of `row`, by the rows' `tables` or `window_tables`."""
    page: int = int32s(tables)[int32s(rows.table_starts)[row] + position // PAGE_SIZE]
    return page
