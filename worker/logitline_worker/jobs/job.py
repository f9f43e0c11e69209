"""What every slot does: score its prompt and give its experts if asked, and end exactly once."""

from typing import NamedTuple

from logitline_protocol.lines import Begin, Done, Experts, PromptLogprob, Reason, SlotLine
from logitline_protocol.shared import derived
from logitline_worker.sampling.pick import Outcome, Pick, Report, SlotError
from logitline_worker.scheduling.pages import Root
from logitline_worker.scheduling.plan import Work
from logitline_worker.scheduling.scheduler import Scheduler
from logitline_worker.scheduling.sequence import Sequence

# Prompt logprobs are kept with the cached pages unless they would take up a good part of one.
_MOST_KEPT_ENTRIES = 32


class Job:
    """By itself, a slot that generates nothing. Subclasses add to `picks`, and have `_advance`."""

    def __init__(self, request: Begin, scheduler: Scheduler, *, continues: bool = False) -> None:
        self.request, self._scheduler = request, scheduler
        params = request.params
        self._prompt_length = len(request.ids) - params.resume
        # A resumed output that is complete needs no pages, and may be one id longer than the context.
        routes_output = (
            params.resume > 0 and params.experts is not None and params.experts < len(request.ids) - 1
        )
        ids = list(request.ids if continues else request.ids[: -1 if routes_output else self._prompt_length])
        root = Root(params.salt, params.adapter)
        self._first = Sequence(request.slot, ids, root, continues, grows=request.max_new - params.resume > 1)
        self._first.unrouted, self._first.routes_last = params.experts, routes_output
        self._generated = 0
        self.end: Reason | SlotError | None = None
        if params.prompt_logprobs is not None:
            self._prompt_report = Report(params.prompt_mode, params.prompt_logprobs, params.ids)
            self._first.unscored = range(params.prompt_start - 1, self._prompt_length - 1)
            if params.prompt_logprobs + len(params.ids) <= _MOST_KEPT_ENTRIES:
                temperature = params.temperature if params.prompt_mode == "scaled" else 1
                self._first.question = self._prompt_report, temperature
        scheduler.add(self._first)

    def prepare(self, work: Work) -> None:
        """Called for all of a step's work before any `picks`, if some slot has a grammar."""

    def picks(self, work: Work) -> list[Pick]:
        """One for each scored position, then those that continue the sequence. May shorten the work."""
        return self._prompt_picks(work)

    def accept(self, work: Work, outcomes: list[Outcome]) -> list[SlotLine]:
        """A step that fails is completed too, or its pages would keep scores for tokens that they lack."""
        sequence = work.sequence
        if work.samples and not (work.scored or sequence.recalled or self.end) and sequence.unrouted is None:
            return self._advance(work, outcomes)
        lines: list[SlotLine] = []
        if sequence.recalled or work.scored:
            first = sequence.unscored.start - len(sequence.recalled)
            found, sequence.recalled = sequence.recalled, []
            for position, outcome in zip(work.scored, outcomes, strict=False):
                if isinstance(outcome, SlotError):
                    self.end = outcome
                    break
                if scores := outcome.scores:
                    sequence.keep(position, scores)
                    found.append(scores)
            lines += [
                PromptLogprob(sequence.slot, position, scores)
                for position, scores in enumerate(found, first + 1)
            ]
        lines += self._experts_before(work, min(work.end, len(self.request.ids) - 1))
        if work.samples and not self.end:
            return lines + self._advance(work, outcomes[len(work.scored) :])
        self._scheduler.complete(work)
        if not (self.end or sequence.continues or sequence.unscored) and sequence.computed >= sequence.wanted:
            self.end = ending(self.request, len(self.request.ids), self.request.ids[-1])
        return lines

    def last_lines(self) -> list[SlotLine]:
        """What is still to be sent when `picks` has failed."""
        return []

    def release(self) -> None:
        self._scheduler.remove(self._first)

    def done(self, reason: Reason, compiled: int) -> Done:
        cached = min(self._first.cached or 0, self._prompt_length)
        return Done(self.request.slot, reason, self._generated, cached, compiled)

    def _experts_before(self, work: Work, end: int) -> list[Experts]:
        sequence, first = work.sequence, work.sequence.unrouted
        if first is None or first >= end:
            return []
        due, work.experts, sequence.unrouted = work.experts[: end - first], work.experts[end - first :], end
        return [Experts(sequence.slot, position, ids) for position, ids in enumerate(due, first)]

    def _prompt_picks(self, work: Work) -> list[Pick]:
        ids, temperature = work.sequence.ids, self.request.params.temperature
        return [Pick(ids[position + 1], self._prompt_report, temperature) for position in work.scored]

    def _advance(self, work: Work, outcomes: list[Outcome]) -> list[SlotLine]:
        raise NotImplementedError


class Asked(NamedTuple):
    works: list[Work]  # those that go ahead
    picks: list[Pick]
    ends: list[int]  # of each work's picks
    failures: dict[int, SlotError]  # by slot


def gather_picks(jobs: dict[int, Job], planned: list[Work]) -> Asked:
    works, picks, ends, failures = asked = Asked([], [], [], {})
    for work in planned:
        try:
            picks += jobs[work.sequence.slot].picks(work)
        except SlotError as error:
            failures[work.sequence.slot] = error
        else:
            works.append(work)
            ends.append(len(picks))
    return asked


def ending(request: Begin, length: int, last: int) -> Reason | None:
    """Why a sequence that has grown to `length` ids, with this `last` one, is over, if it is."""
    output_length = length - len(request.ids) + request.params.resume
    if output_length and last in derived(request.params.stop_ids, frozenset):
        return "stop"
    return "length" if output_length >= request.max_new else None
