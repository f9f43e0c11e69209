"""What a drafted token costs and what it gains, from measured times and hits."""

from collections.abc import Sequence

# How far one run moves the times of all sizes, and that of its own size besides.
_COMMON_SHARE, _OWN_SHARE = 0.2, 0.05
_MOST_SURPRISE = 1.5  # a run that was held up says little of the next
_GRADES = 8
# How far one guess moves the rates of its own sequence, and those that the next sequences start from.
_SEQUENCE_SHARE, _WORKER_SHARE = 0.05, 0.02
_HOPE = 0.7


class Costs:
    """The seconds that a model takes for a run of so many rows."""

    def __init__(self, few: Sequence[float], per_row: float) -> None:
        """`few` are those of 1, 2, ... rows. More rows no longer wait for the weights, and cost `per_row`."""
        self._few, self._per_row = list(few), per_row
        self._pace = 1.0  # which follows the length of the contexts, and the load on the machine

    def __call__(self, rows: int) -> float:
        if rows > len(self._few):
            return max(rows * self._per_row, self(len(self._few)))
        # A size that once seemed slow would otherwise never be tried again.
        return self._pace * min(self._few[max(rows, 1) - 1 :])

    def note(self, rows: int, seconds: float) -> None:
        if seconds <= 0:
            return
        surprise = min(seconds / self(rows), _MOST_SURPRISE)
        if rows <= len(self._few):
            self._few[rows - 1] = min(self._few[rows - 1 :]) * surprise**_OWN_SHARE
            self._pace *= surprise**_COMMON_SHARE
        else:
            self._per_row += _COMMON_SHARE * (surprise * self(rows) / rows - self._per_row)


class Agreement:
    """How often a draft model's guess comes true: overall, and by the probability that it gave the guess."""

    def __init__(self, common: "Agreement | None" = None) -> None:
        """A sequence's starts from the `common` one of its worker, which it also keeps informed."""
        self._common = common
        self.overall: float = common.overall if common else _HOPE
        first = [(grade + 0.5) / _GRADES for grade in range(_GRADES)]
        self._graded: list[float] = common._graded.copy() if common else first

    def at(self, confidence: float) -> float:
        return self._graded[_grade(confidence)]

    def note(self, confidence: float, hit: bool) -> None:
        share = _SEQUENCE_SHARE if self._common else _WORKER_SHARE
        self.overall += share * (hit - self.overall)
        self._graded[_grade(confidence)] += share * (hit - self.at(confidence))
        if self._common:
            self._common.note(confidence, hit)


class Step:
    """One that is being filled with drafts, for the most tokens a second."""

    def __init__(self, costs: Costs, rows: int, tokens: float) -> None:
        self._costs = costs
        self.rows, self.tokens = rows, tokens  # the tokens are those that it is expected to yield
        self.drafting_seconds = 0.0

    @property
    def seconds_a_token(self) -> float:
        return self.seconds_a_token_with(0, 0)

    def seconds_a_token_with(self, rows: int, tokens: float, drafting_seconds: float = 0) -> float:
        seconds = self.drafting_seconds + drafting_seconds + self._costs(self.rows + rows)
        return seconds / (self.tokens + tokens)

    def gains_by(self, rows: int, tokens: float, drafting_seconds: float = 0) -> bool:
        return self.seconds_a_token_with(rows, tokens, drafting_seconds) < self.seconds_a_token

    def add(self, rows: int, tokens: float) -> None:
        self.rows += rows
        self.tokens += tokens


def expected_hits(rate: float, length: int) -> float:
    """Of a draft, which counts up to its first miss."""
    return sum(rate**place for place in range(1, length + 1))


def _grade(confidence: float) -> int:
    return min(int(confidence * _GRADES), _GRADES - 1)
