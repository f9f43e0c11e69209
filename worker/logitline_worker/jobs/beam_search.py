"""Beam search on raw logprobs, by the rules of transformers with early_stopping=False."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from logitline_protocol.lines import Params, Reason, Scores
from logitline_worker.sampling.pick import Picked

_LOWEST = float(np.finfo(np.float32).min)


class Hypothesis(NamedTuple):
    tokens: tuple[int, ...] = ()
    scores: tuple[Scores, ...] = ()
    cumulative: float = 0.0  # summed in float32
    tail: bytes = b""  # as much of the text's end as a stop string could span


@dataclass(frozen=True)
class Finished:
    hypothesis: Hypothesis
    score: float
    reason: Reason


class BeamSearch:
    def __init__(self, params: Params, max_new: int, spelled: list[bytes]) -> None:
        """`spelled` gives each id's bytes, and is needed only with stop strings."""
        self._params, self._max_new, self._spelled = params, max_new, spelled
        self._stop_ids = frozenset(params.stop_ids)
        self._stops = [stop.encode() for stop in params.beam_stops]
        self._tail_length = max(map(len, self._stops), default=0)
        self.live = [Hypothesis()]  # best first; empty once the search is over
        self.finished: list[Finished] = []  # best first

    @property
    def candidates(self) -> int:
        """Alternatives to look at for each beam: enough to fill the width after those that stop."""
        params = self._params
        return params.beams + max(params.beams, len(self._stop_ids)) + 16 * len(self._stops)

    def advance(self, rows: list[Picked]) -> None:
        """Extend by one token, given the alternatives after each live beam."""
        params, length = self._params, len(self.live[0].tokens) + 1
        may_stop = length > params.min_tokens
        # Each row is best first already, so a merge looks only at the options that are taken.
        options = heapq.merge(
            *(self._options(parent, row, may_stop) for parent, row in zip(self.live, rows, strict=True)),
            key=itemgetter(0),
            reverse=True,
        )
        self.live = []
        for standing, (cumulative, parent, row, place) in enumerate(options):
            if len(self.live) == params.beams or (length == self._max_new and standing == params.beams):
                break
            child = self._child(parent, row, place, cumulative)
            stopped = may_stop and self._stops_here(parent, child)
            if not stopped and length < self._max_new:
                self.live.append(child)
            elif standing < params.beams:
                self.finished.append(Finished(child, self._score(child), "stop" if stopped else "length"))
        self.finished.sort(key=lambda finished: -finished.score)
        del self.finished[params.beams :]
        if (
            len(self.finished) == params.beams
            and self.live
            and self._score(self.live[0]) <= self.finished[-1].score
        ):
            self.live = []

    def _options(
        self, parent: Hypothesis, row: Picked, may_stop: bool
    ) -> Iterator[tuple[float, Hypothesis, Picked, int]]:
        assert row.scores
        for place, logprob in enumerate(row.scores.top_logprobs[: self.candidates]):
            if may_stop or row.scores.top_ids[place] not in self._stop_ids:
                yield float(np.float32(parent.cumulative + logprob)), parent, row, place

    def _child(self, parent: Hypothesis, row: Picked, place: int, cumulative: float) -> Hypothesis:
        assert row.scores
        found, top = row.scores, self._params.logprobs or 0
        token = found.top_ids[place]
        scores = Scores(
            found.top_logprobs[place],
            row.top_ranks[place],
            found.top_ids[:top],
            found.top_logprobs[:top],
            found.named_ids,
            found.named_logprobs,
        )
        tail = parent.tail[-self._tail_length :] + self._spelled[token] if self._stops else b""
        return Hypothesis((*parent.tokens, token), (*parent.scores, scores), cumulative, tail)

    def _stops_here(self, parent: Hypothesis, child: Hypothesis) -> bool:
        """A stop string counts only if this token completes it."""
        if child.tokens[-1] in self._stop_ids:
            return True
        old = min(len(parent.tail), self._tail_length)
        return any(stop in child.tail[max(old - len(stop) + 1, 0) :] for stop in self._stops)

    def _score(self, hypothesis: Hypothesis) -> float:
        score = hypothesis.cumulative / len(hypothesis.tokens) ** self._params.length_penalty
        return float(np.float32(max(score, _LOWEST)))
