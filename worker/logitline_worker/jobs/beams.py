"""A slot that runs a beam search.

Each live beam is a sequence for one step, forked from its parent. It gets the pages that the parent left in
the cache, so beams share all but their last page, and its snapshot if the model has recurrences. They are
queued, batched and evicted like any other work.
"""

from logitline_protocol.lines import Beam, Begin, Live, Logprob, SlotLine, Token
from logitline_worker.backends.picks import MAX_TOP
from logitline_worker.jobs.beam_search import BeamSearch
from logitline_worker.jobs.job import Job
from logitline_worker.sampling.pick import Outcome, Pick, Picked, Report, SlotError
from logitline_worker.scheduling.plan import Work
from logitline_worker.scheduling.scheduler import Scheduler
from logitline_worker.scheduling.sequence import Sequence, forks


class Beams(Job):
    def __init__(self, request: Begin, scheduler: Scheduler, search: BeamSearch) -> None:
        super().__init__(request, scheduler, continues=True)
        self._search = search
        top = min(max(search.candidates, request.params.logprobs or 0), MAX_TOP)
        self._pick = Pick(0, Report("raw", top, request.params.ids))
        self._rows: dict[Sequence, Picked | None] = {self._first: None}  # in the order of the live beams
        self._parents: list[Sequence] = []

    def picks(self, work: Work) -> list[Pick]:
        return self._prompt_picks(work) + [self._pick] * work.samples

    def release(self) -> None:
        for sequence in self._rows:
            self._scheduler.remove(sequence)
        self._forget([*self._parents, *self._rows])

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
        self._parents = list(self._rows)
        children = forks(self._parents, [(beam.parent_place, beam.token) for beam in self._search.live])
        self._rows = dict.fromkeys(children)
        self._scheduler.add_beams(children)
        if not children:
            return self._results()
        return self._live_lines() if self.request.params.live else []

    def _live_lines(self) -> list[SlotLine]:
        slot, live = self.request.slot, self._search.live
        index = live[0].length - 1
        parents, ids = [beam.parent_place for beam in live], [beam.token for beam in live]
        lines: list[SlotLine] = [Live(slot, index, parents, ids, [beam.cumulative for beam in live])]
        if self.request.params.logprobs is not None:
            lines += [Logprob(slot, place, beam.scores) for place, beam in enumerate(live)]
        return lines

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
            for index, step in enumerate(beam.path()):
                lines.append(Token(slot, index, step.token))
                if self.request.params.logprobs is not None:
                    lines.append(Logprob(slot, index, step.scores))
            self._generated += beam.length
        self.end = self._search.finished[0].reason
        return lines
