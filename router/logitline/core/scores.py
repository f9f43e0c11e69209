"""The logprobs of a run of positions, as arrays: 8 bytes a value, where Python's lists take 64."""

import math
from array import array
from collections.abc import Sequence

from logitline_protocol.lines import Scores

MASKED = -9999.0  # JSON has no infinity
_COLUMNS = ("logprobs", "ranks", "top_ids", "top_logprobs", "named_logprobs")


class ScoreTable:
    __slots__ = ("_top_ends", "logprobs", "named_ids", "named_logprobs", "ranks", "top_ids", "top_logprobs")

    def __init__(self, named_ids: Sequence[int] = ()) -> None:
        self.named_ids = named_ids
        self.logprobs, self.ranks = array("f"), array("i")
        self.top_ids, self.top_logprobs = array("i"), array("f")
        self.named_logprobs = array("f")
        self._top_ends = array("q", (0,))  # masked tokens are left out, so rows differ in length

    def __len__(self) -> int:
        return len(self.logprobs)

    def append(self, scores: Scores) -> None:
        self.logprobs.append(MASKED if scores.logprob == -math.inf else scores.logprob)
        self.ranks.append(scores.rank)
        self.top_ids.fromlist(scores.top_ids)
        self.top_logprobs.fromlist(scores.top_logprobs)
        self._top_ends.append(len(self.top_ids))
        named = scores.named_logprobs
        if -math.inf in named:
            named = [MASKED if value == -math.inf else value for value in named]
        self.named_logprobs.fromlist(named)

    def copy(self) -> "ScoreTable":
        table = ScoreTable(self.named_ids)
        table._top_ends = self._top_ends[:]
        for name in _COLUMNS:
            setattr(table, name, getattr(self, name)[:])
        return table

    def extend(self, other: "ScoreTable") -> None:
        self._top_ends.extend(len(self.top_ids) + end for end in other._top_ends[1:])
        for name in _COLUMNS:
            getattr(self, name).extend(getattr(other, name))

    def top(self, position: int, k: int) -> tuple[Sequence[int], Sequence[float]]:
        """The ids and logprobs of at most k alternatives, best first."""
        start = self._top_ends[position]
        end = min(self._top_ends[position + 1], start + k)
        return self.top_ids[start:end], self.top_logprobs[start:end]

    def named(self, position: int) -> tuple[Sequence[int], Sequence[float]]:
        count = len(self.named_ids)
        return self.named_ids, self.named_logprobs[position * count : (position + 1) * count]
