"""Beam search on raw logprobs, by the rules of transformers with early_stopping=False."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from logitline_protocol.lines import Params, Reason, Scores, beam_score
from logitline_protocol.shared import derived
from logitline_worker.jobs.beam_stops import NOT_BEGUN, BeamStops, Begun
from logitline_worker.sampling.pick import Picked

_OPTIONS_AT_ONCE = 1024


class Hypothesis(NamedTuple):
    """Its last token. The others are with its ancestors, so a step does not copy them."""

    parent: "Hypothesis | None" = None
    parent_place: int = 0  # among the beams that were live
    length: int = 0
    token: int = 0
    scores: Scores = Scores(0.0, 1)
    cumulative: float = 0.0  # summed in float32
    begun: Begun = NOT_BEGUN

    def path(self) -> list["Hypothesis"]:
        """One for each token, from the first."""
        path, step = [], self
        while step.parent is not None:
            path.append(step)
            step = step.parent
        return path[::-1]


@dataclass(frozen=True)
class Finished:
    hypothesis: Hypothesis
    score: float
    reason: Reason


class BeamSearch:
    def __init__(self, params: Params, max_new: int, stops: BeamStops | None) -> None:
        self._params, self._max_new, self._stops = params, max_new, stops
        self._stop_ids: frozenset[int] = derived(params.stop_ids, frozenset)
        self.live = [Hypothesis()]  # best first; empty once the search is over
        self.finished: list[Finished] = []  # best first

    @property
    def candidates(self) -> int:
        """Alternatives to look at for each beam: enough to fill the width after those that stop."""
        params = self._params
        return params.beams + max(params.beams, len(self._stop_ids)) + 16 * len(params.beam_stops)

    def advance(self, rows: list[Picked]) -> None:
        """Extend by one token, given the alternatives after each live beam."""
        params, length = self._params, self.live[0].length + 1
        may_stop = length > params.min_tokens
        parents, self.live = self.live, []
        for standing, (cumulative, beam, place, token) in enumerate(self._options(parents, rows, may_stop)):
            if len(self.live) == params.beams or (length == self._max_new and standing == params.beams):
                break
            stopped = may_stop and (
                token in self._stop_ids or (self._stops and self._stops.completes(parents[beam].begun, token))
            )
            if not stopped and length < self._max_new:
                self.live.append(self._child(parents[beam], beam, rows[beam], place, cumulative))
            elif standing < params.beams:
                child = self._child(parents[beam], beam, rows[beam], place, cumulative)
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
        self, parents: list[Hypothesis], rows: list[Picked], may_stop: bool
    ) -> Iterator[tuple[float, int, int, int]]:
        """The sum, beam, place in its row and token of each. Best first, and ties in the order given."""
        found, most = [row.scores for row in rows if row.scores], self.candidates
        sums = [
            np.add(scores.top_logprobs[:most], parent.cumulative).astype(np.float32)
            for parent, scores in zip(parents, found, strict=True)
        ]
        cumulative = np.concatenate(sums)
        beams = np.repeat(np.arange(len(sums)), [len(row) for row in sums])
        places = np.concatenate([np.arange(len(row)) for row in sums])
        order = np.argsort(-cumulative, kind="stable")
        # A search seldom looks beyond the first part.
        for start in range(0, len(order), _OPTIONS_AT_ONCE):
            part = order[start : start + _OPTIONS_AT_ONCE]
            columns = (column[part].tolist() for column in (cumulative, beams, places))
            for total, beam, place in zip(*columns, strict=True):
                token = found[beam].top_ids[place]
                if may_stop or token not in self._stop_ids:
                    yield total, beam, place, token

    def _child(self, parent: Hypothesis, beam: int, row: Picked, place: int, cumulative: float) -> Hypothesis:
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
        begun = self._stops.after(parent.begun, token) if self._stops else NOT_BEGUN
        return Hypothesis(parent, beam, parent.length + 1, token, scores, cumulative, begun)

    def _score(self, hypothesis: Hypothesis) -> float:
        return beam_score(hypothesis.cumulative, hypothesis.length, self._params.length_penalty)
