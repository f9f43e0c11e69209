"""The rows of one run, as the kernels read them: int64 numbers at a fixed address on the device.

A header is followed by one record a row. Record i also describes attention's tile i, a run of
consecutive rows of one span; there are never more tiles than rows.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from logitline_worker.backends.columns import Columns
from logitline_worker.backends.cuda.device import upload
from logitline_worker.backends.interface import Span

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
        columns = Columns(spans)
        # Shared pages leave the tables' total length without a useful bound, so they have no fixed place.
        self._tables = upload(columns.tables, self.numbers.device)
        count, bounds = len(columns.tokens), columns.tile_starts(self._tile_rows)
        records = np.zeros((count, _RECORD.value), np.int64)
        records[:, TOKEN.value], records[:, POSITION.value] = columns.tokens, columns.positions
        records[:, SLOT.value] = columns.slots(columns.tables)
        tiles, starts = records[: len(bounds) - 1], bounds[:-1]
        tiles[:, TILE_START.value], tiles[:, TILE_ROWS.value] = starts, bounds[1:] - starts
        tiles[:, TILE_PAGES.value] = (
            4 * columns.table_starts[starts].astype(np.int64) + self._tables.data_ptr()
        )
        numbers = np.concatenate([(count, len(tiles), columns.positions.max()), records.ravel()])
        self.numbers[: len(numbers)].copy_(torch.from_numpy(numbers), non_blocking=True)
        return count
