"""Means and percentiles of any number of values, in constant memory. No I/O."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

_ENOUGH_ROWS = 30
BLOCK = 64


class _Groups:
    """The mean of values that come in groups, within which they need not be independent."""

    def __init__(self) -> None:
        self.groups = self.count = 0
        self.sum = self._sums_squared = self._products = self._counts_squared = 0.0

    def add(self, values: Sequence[float]) -> None:
        total, count = math.fsum(values), len(values)
        self.groups += 1
        self.count += count
        self.sum += total
        self._sums_squared += total * total
        self._products += total * count
        self._counts_squared += count * count

    def standard_error(self) -> float | None:
        if self.groups < 2:
            return None
        mean = self.sum / self.count
        spread = self._sums_squared - 2 * mean * self._products + mean * mean * self._counts_squared
        return math.sqrt(max(spread, 0.0) * self.groups / (self.groups - 1)) / self.count


class Mean:
    """Over tokens. Those of one text go up and down together, so the error is taken over rows, or where
    there are too few of them over blocks of tokens.
    """

    def __init__(self) -> None:
        self._rows, self._blocks = _Groups(), _Groups()

    def add_row(self, values: Sequence[float]) -> None:
        self._rows.add(values)
        for start in range(0, len(values), BLOCK):
            self._blocks.add(values[start : start + BLOCK])

    @property
    def value(self) -> float:
        return self._rows.sum / self._rows.count

    @property
    def is_over_rows(self) -> bool:
        return self._rows.groups >= _ENOUGH_ROWS

    @property
    def standard_error(self) -> float | None:
        return (self._rows if self.is_over_rows else self._blocks).standard_error()


class Histogram:
    """Counts values by their first three digits. Rounding keeps their order, so a percentile has them too."""

    def __init__(self) -> None:
        self.counts: Counter[float] = Counter()

    def add(self, values: Iterable[float]) -> None:
        self.counts.update(float(f"{value:.3g}") for value in values)

    def percentile(self, per_mille: int) -> float:
        """The least value that so many thousandths of all do not exceed."""
        wanted, seen = self.counts.total() * per_mille, 0
        for value, count in sorted(self.counts.items()):
            if (seen := seen + count * 1000) >= wanted:
                return value
        raise ValueError("there is no value")
