"""The rows of one run, as the kernels read them: int64 numbers at a fixed address on the device.

A header is followed by one record a row. Record i also describes attention's tile i, a run of
consecutive rows of one span; there are never more tiles than rows.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from logitline_worker.backends.cuda.device import upload
from logitline_worker.backends.interface import Span
from logitline_worker.graph.state import PAGE_SIZE, pages_for

ROW_COUNT, TILE_COUNT, LAST_POSITION, _HEADER = map(tl.constexpr, range(4))
# A slot is page * PAGE_SIZE + offset. TILE_PAGES is the address of the span's int32 page table.
TOKEN, POSITION, SLOT, TILE_START, TILE_ROWS, TILE_PAGES, _RECORD = map(tl.constexpr, range(7))


@triton.jit
def field(rows: tl.tensor, index: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    """A record past the last row reads as 0."""
    return tl.load(rows + _HEADER + index * _RECORD + FIELD, mask=index < tl.load(rows + ROW_COUNT), other=0)


class Rows:
    def __init__(self, capacity: int, tile_rows: int, place: torch.device) -> None:
        self.numbers = torch.zeros(_HEADER.value + capacity * _RECORD.value, dtype=torch.int64, device=place)
        self._tile_rows = tile_rows

    def fill(self, spans: Sequence[Span]) -> int:
        """Returns the number of rows."""
        rows: list[tuple[int, int, int]] = []
        tiles: list[tuple[int, int, int]] = []
        tables: list[int] = []
        for start, tokens, pages, *_ in spans:
            for first in range(0, len(tokens), self._tile_rows):
                tiles.append((len(rows) + first, min(self._tile_rows, len(tokens) - first), len(tables)))
            for position, token in enumerate(tokens, start):
                rows.append(
                    (token, position, pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE)
                )
            tables += pages[: pages_for(start + len(tokens))]
        # Shared pages leave the tables' total length without a useful bound, so they have no fixed place.
        self._tables = upload(np.array(tables, np.int32), self.numbers.device)
        records = np.zeros((len(rows), _RECORD.value), np.int64)
        records[:, : TILE_START.value] = rows
        records[: len(tiles), TILE_START.value :] = tiles
        records[:, TILE_PAGES.value] = self._tables.data_ptr() + 4 * records[:, TILE_PAGES.value]
        numbers = np.concatenate([(len(rows), len(tiles), records[:, POSITION.value].max()), records.ravel()])
        self.numbers[: len(numbers)].copy_(torch.from_numpy(numbers), non_blocking=True)
        return len(rows)
