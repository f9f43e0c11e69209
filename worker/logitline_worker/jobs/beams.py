"""A slot that runs a beam search.

Each live beam is a sequence for one step. The prefix cache hands it its parent's pages, so beams share
all but their last page, and its snapshot if the model has recurrences. They are queued, batched and evicted
like any other work.
"""

from logitline_protocol.lines import Beam, Begin, Logprob, SlotLine, Token
from logitline_worker.backends.picks import MAX_TOP
from logitline_worker.jobs.beam_search import BeamSearch
from logitline_worker.jobs.job import Job
from logitline_worker.sampling.pick import Outcome, Pick, Picked, Report, SlotError
from logitline_worker.scheduling.plan import Work
from logitline_worker.scheduling.scheduler import Scheduler
from logitline_worker.scheduling.sequence import Sequence


class Beams(Job):
    def __init__(self, request: Begin, scheduler: Scheduler, search: BeamSearch) -> None:
        super().__init__(request, scheduler, continues=True)
        self._search = search
        top = min(max(search.candidates, request.params.logprobs or 0), MAX_TOP)
        self._pick = Pick(0, Report("raw", top, request.params.ids))
        self._rows: dict[Sequence, Picked | None] = {self._first: None}  # in the order of the live beams
        self._parents: list[Sequence] = []

    def release(self) -> None:
        for sequence in self._rows:
            self._scheduler.remove(sequence)
        self._forget([*self._parents, *self._rows])

    def _next_picks(self, work: Work) -> list[Pick]:
        return [self._pick]

    def _advance(self, work: Work, outcomes: list[Outcome]) -> list[SlotLine]:
        self._scheduler.complete(work)
        self._scheduler.remove(work.sequence)
        [outcome] = outcomes
        if isinstance(outcome, SlotError):
            self.end = outcome
            return []
        self._rows[work.sequence] = outcome
        rows = [row for row in self._rows.values() if row]
        if len(rows) < len(self._rows):
            return []
        self._search.advance(rows)
        self._forget(self._parents)
        self._parents, request = list(self._rows), self.request
        self._rows = {
            Sequence(request.slot, [*request.ids, *beam.tokens], self._first.root): None
            for beam in self._search.live
        }
        self._scheduler.add_beams(list(self._rows))
        return [] if self._rows else self._results()

    def _forget(self, beams: list[Sequence]) -> None:
        """A snapshot for each beam and token would push out all others. The prompt's stays."""
        for sequence in beams:
            if sequence is not self._first:
                self._scheduler.memory.forget(sequence)

    def _results(self) -> list[SlotLine]:
        if not self._search.finished:
            self.end = SlotError("numeric", "every token is masked: min_tokens leaves no beam a way to go on")
            return []
        slot = self.request.slot
        lines: list[SlotLine] = []
        for number, finished in enumerate(self._search.finished):
            beam = finished.hypothesis
            lines.append(Beam(slot, number, finished.score, beam.cumulative, finished.reason))
            for index, (token, scores) in enumerate(zip(beam.tokens, beam.scores, strict=True)):
                lines.append(Token(slot, index, token))
                if self.request.params.logprobs is not None:
                    lines.append(Logprob(slot, index, scores))
            self._generated += len(beam.tokens)
        self.end = self._search.finished[0].reason
        return lines
