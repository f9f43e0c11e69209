"""The rows of one run, as the kernels read them: int64 numbers at a fixed address on the device.

A header is followed by one record a row. Record i also describes span i, and attention's tile i, a run of
consecutive rows of one span; there are never more of either than rows.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from logitline_worker.backends.columns import Columns
from logitline_worker.backends.cuda.adapters import RANK_STEP
from logitline_worker.backends.cuda.device import upload
from logitline_worker.backends.interface import Span

# LATENTS is the address of the adapters' float32 scratch, whose rows hold MOST_STEPS steps of ranks.
ROW_COUNT, TILE_COUNT, SPAN_COUNT, LAST_POSITION, LATENTS, MOST_STEPS, _HEADER = map(tl.constexpr, range(7))
# A slot is page * PAGE_SIZE + offset. ADAPTER is the address of an adapter's table, or 0.
TOKEN, POSITION, SLOT, WINDOW_SLOT, ADAPTER = map(tl.constexpr, range(5))
# The last two are the addresses of the span's int32 page tables.
TILE_START, TILE_ROWS, TILE_PAGES, TILE_WINDOW_PAGES = map(tl.constexpr, range(5, 9))
_SPAN_START, _SPAN_ROWS, _SOURCE, _TARGET, _KEPT, _RECORD = map(tl.constexpr, range(9, 15))


@triton.jit
def field(rows: tl.tensor, index: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    """A record past the last row reads as 0."""
    return tl.load(rows + _HEADER + index * _RECORD + FIELD, mask=index < tl.load(rows + ROW_COUNT), other=0)


@triton.jit
def carry_of(rows: tl.tensor, span: tl.tensor) -> tuple[tl.tensor, ...]:
    """A span's first row, its number of rows, and its Carry."""
    record = rows + _HEADER + span * _RECORD
    first, count = tl.load(record + _SPAN_START), tl.load(record + _SPAN_ROWS).to(tl.int32)
    kept = tl.minimum(tl.load(record + _KEPT).to(tl.int32), count)
    return first, count, tl.load(record + _SOURCE), tl.load(record + _TARGET), kept


class Rows:
    def __init__(self, capacity: int, tile_rows: int, place: torch.device) -> None:
        self.numbers = torch.zeros(_HEADER.value + capacity * _RECORD.value, dtype=torch.int64, device=place)
        self.tokens = self.numbers[_HEADER.value + TOKEN.value :: _RECORD.value]
        self.tile_rows = tile_rows
        self.latents_a_rank = 0  # the most that a row has at any site
        self.is_adapted = False
        self._latents = torch.empty(0, device=place)

    def fill(self, spans: Sequence[Span]) -> int:
        """Returns the number of rows."""
        columns = Columns(spans)
        count, bounds = len(columns.tokens), columns.tile_starts(self.tile_rows)
        records = np.zeros((count, _RECORD.value), np.int64)
        records[:, TOKEN.value], records[:, POSITION.value] = columns.tokens, columns.positions
        tiles, starts = records[: len(bounds) - 1], bounds[:-1]
        tiles[:, TILE_START.value], tiles[:, TILE_ROWS.value] = starts, bounds[1:] - starts
        own, lengths = records[: len(spans)], np.diff(columns.span_starts)
        own[:, _SPAN_START.value], own[:, _SPAN_ROWS.value] = columns.span_starts[:-1], lengths
        own[:, _SOURCE.value :] = columns.carries().reshape(len(spans), -1)

        # Shared pages leave the tables' total length without a useful bound, so they have no fixed place.
        self._tables, offsets = [], 4 * columns.table_starts[starts].astype(np.int64)
        for tables, slot, pages in (
            (columns.tables, SLOT, TILE_PAGES),
            (columns.window_tables(), WINDOW_SLOT, TILE_WINDOW_PAGES),
        ):
            if len(tables):
                self._tables.append(upload(tables, self.numbers.device))
                records[:, slot.value] = columns.slots(tables)
                tiles[:, pages.value] = offsets + self._tables[-1].data_ptr()

        self.is_adapted = any(columns.adapters) and self.latents_a_rank > 0
        latents = self._adapt(records, columns.adapters, lengths) if self.is_adapted else (0, 0)
        header = (count, len(tiles), len(spans), columns.positions.max(), *latents)
        numbers = np.concatenate([header, records.ravel()])
        self.numbers[: len(numbers)].copy_(torch.from_numpy(numbers), non_blocking=True)
        return count

    def _adapt(
        self, records: NDArray[Any], adapters: Sequence[Any], lengths: NDArray[Any]
    ) -> tuple[int, int]:
        """Returns LATENTS and MOST_STEPS. No rank is too high, so the latents have no fixed place either."""
        records[:, ADAPTER.value] = np.repeat([each.address if each else 0 for each in adapters], lengths)
        ranks = max(each.ranks for each in adapters if each)
        if (size := max(len(records) * self.latents_a_rank * ranks, 1)) > len(self._latents):
            self._latents = self._latents.new_empty(size)
        return self._latents.data_ptr(), ranks // RANK_STEP.value
