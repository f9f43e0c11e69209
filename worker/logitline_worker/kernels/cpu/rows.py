"""The rows of one run, as the kernels read them."""

from collections.abc import Sequence

import numpy as np

from logitline_worker.kernels.cpu.memory import address
from logitline_worker.kernels.cpu.simd import Record, inline, int32s
from logitline_worker.kernels.interface import Span
from logitline_worker.scheduling.pages import PAGE_SIZE, pages_for

ROW_GROUP = 8  # rows in one item of a row-wise kernel
ROW_BLOCK = 132  # most rows in one item of a matmul: their inputs should stay in the L2 cache

ROWS = np.dtype(
    [
        (name, "i8")
        for name in (
            "count",
            "groups",  # items of a row-wise kernel
            "blocks",  # row blocks of a matmul
            "tiles",  # query tiles of attention: consecutive rows of one span
            "tokens",
            "positions",
            "table_starts",  # where each row's page table starts in `tables`
            "tables",
            "tile_starts",  # one more than there are tiles
        )
    ]
)


class Rows:
    """A ROWS record at a fixed address, refilled for each run."""

    def __init__(self, tile_rows: int) -> None:
        self.record = np.zeros(1, ROWS)
        self._tile_rows = tile_rows
        self._numbers = np.empty(0, np.int32)

    def field_address(self, name: str) -> int:
        return address(self.record[name])

    def fill(self, spans: Sequence[Span]) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        table_starts: list[int] = []
        tables: list[int] = []
        tile_starts: list[int] = []
        for start, ids, pages in spans:
            tile_starts += range(len(tokens), len(tokens) + len(ids), self._tile_rows)
            tokens += ids
            positions += range(start, start + len(ids))
            table_starts += [len(tables)] * len(ids)
            tables += pages[: pages_for(start + len(ids))]
        count = len(tokens)
        self._numbers = np.array([*tokens, *positions, *table_starts, *tables, *tile_starts, count], np.int32)
        base = address(self._numbers)
        starts = (0, count, 2 * count, 3 * count, 3 * count + len(tables))
        sizes = (count, -(-count // ROW_GROUP), -(-count // ROW_BLOCK), len(tile_starts))
        self.record[0] = (*sizes, *(base + 4 * start for start in starts))


@inline
def rows_of_group(rows: Record, group: int) -> range:
    return range(group * ROW_GROUP, min((group + 1) * ROW_GROUP, rows.count))


@inline
def page_of(rows: Record, row: int, position: int) -> int:
    """The page that holds `position` in the sequence of `row`."""
    page: int = int32s(rows.tables)[int32s(rows.table_starts)[row] + position // PAGE_SIZE]
    return page
