"""A run's spans as arrays of int32, made without a step of Python for each row or page."""

from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain

import numpy as np
from numpy.typing import NDArray

from logitline_worker.backends.interface import Span
from logitline_worker.graph.state import PAGE_SIZE

Numbers = NDArray[np.int32]


class Columns:
    """`tokens`, `positions` and `table_starts` are by row. The last is a place in `tables`."""

    def __init__(self, spans: Sequence[Span]) -> None:
        starts, ids, self._pages, self._window_pages, self._carries, self.adapters = zip(*spans, strict=True)
        self.tokens = _numbers(chain.from_iterable(ids))
        self.span_starts = _bounds(ids)  # each span's first row, and then the number of rows
        self.tables = _joined(self._pages)
        owners = np.arange(len(spans)).repeat(self.span_starts[1:] - self.span_starts[:-1])
        self._offsets = np.arange(len(owners), dtype=np.int32) - self.span_starts[owners]
        self.positions = _numbers(starts)[owners] + self._offsets
        self.table_starts = _bounds(self._pages)[owners]

    def tile_starts(self, tile_rows: int) -> Numbers:
        """The first row of each run of up to so many rows of one span, and then the number of rows."""
        return np.append(np.flatnonzero(self._offsets % tile_rows == 0), len(self.tokens)).astype(np.int32)

    def slots(self, tables: Numbers) -> Numbers:
        """Each row's page * PAGE_SIZE + offset, by `tables` or `window_tables`."""
        pages, offsets = np.divmod(self.positions, PAGE_SIZE)
        slots: Numbers = tables[self.table_starts + pages] * PAGE_SIZE + offsets
        return slots

    def window_tables(self) -> Numbers:
        """Laid out like `tables`, or empty if no span has any."""
        if not any(self._window_pages):
            return _numbers(())
        return _joined(
            own if len(own) == len(pages) else [*own, *[0] * len(pages)][: len(pages)]
            for own, pages in zip(self._window_pages, self._pages, strict=True)
        )

    def carries(self) -> Numbers:
        """The numbers of each span's Carry in turn."""
        first, count = self._carries[0], len(self._carries)
        if self._carries.count(first) == count:  # as in a model without recurrences
            return _numbers(first)[None].repeat(count, 0).ravel()
        return _numbers(chain.from_iterable(self._carries))


def _numbers(values: Iterable[int]) -> Numbers:
    return np.fromiter(values, np.int32)


def _joined(tables: Iterable[Sequence[int]]) -> Numbers:
    arrays = [table if type(table) is array else array("i", table) for table in tables]
    return np.frombuffer(bytearray().join(arrays), np.int32)


def _bounds(parts: Iterable[Sequence[int]]) -> Numbers:
    return _numbers(accumulate(map(len, parts), initial=0))
