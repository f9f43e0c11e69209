"""A slot that samples one sequence."""

from logitline_protocol.lines import Begin, Done, Experts, Logprob, Reason, SlotLine, Token
from logitline_protocol.shared import derived
from logitline_worker.jobs.job import Job, ending
from logitline_worker.sampling.pick import Outcome, Pick, SlotError
from logitline_worker.sampling.sampler import Sampler
from logitline_worker.scheduling.drafts import Drafter
from logitline_worker.scheduling.plan import Work
from logitline_worker.scheduling.scheduler import Scheduler

Line = Token | Logprob | Experts


class Generation(Job):
    """Under a grammar, a token drawn after a drafted one is held back until the grammar's own walk has passed
    it, which is by the next step. It may turn out that the grammar fails before it.
    """

    def __init__(self, request: Begin, scheduler: Scheduler, sampler: Sampler) -> None:
        super().__init__(request, scheduler, continues=True)
        self._sampler = sampler
        self._held: list[Line] = []
        self._stop_ids: frozenset[int] = derived(request.params.stop_ids, frozenset)
        if request.max_new > 1:
            self._first.drafter = Drafter(self._prompt_length + request.max_new)

    def prepare(self, work: Work) -> None:
        if work.samples:
            self._sampler.prepare(work.sequence.ids, work.draft)

    def picks(self, work: Work) -> list[Pick]:
        grammar = self._sampler.grammar
        if grammar and work.samples and not grammar.ready:
            # All but the last position is computed now, so that a later step has only one row to add.
            work.end, work.samples, work.draft = max(work.end - 1, work.sequence.computed), False, []
        if not work.samples:
            return self._prompt_picks(work)
        picks = self._sampler.picks(work.sequence.ids, work.draft)
        if work.draft:
            del work.draft[len(picks) - 1 :]
        return self._prompt_picks(work) + picks if work.scored else picks

    def done(self, reason: Reason, compiled: int) -> Done:
        unsent = sum(isinstance(line, Token) for line in self._held)
        self._generated = len(self._first.ids) - len(self.request.ids) - unsent
        return super().done(reason, compiled)

    def last_lines(self) -> list[SlotLine]:
        grammar = self._sampler.grammar
        return [line for line in self._held if grammar and self._index_of(line) < grammar.passed]

    def _index_of(self, line: Line) -> int:
        """Of the token that it belongs to."""
        return line.position + 1 - self._prompt_length if isinstance(line, Experts) else line.index

    def _advance(self, work: Work, outcomes: list[Outcome]) -> list[SlotLine]:
        sure, self._held = self._held, []
        self.end = self._take(work, outcomes[0], sure)
        self._scheduler.complete(work, self._take_drafted(work, outcomes[1:], sure) if work.draft else 0)
        return [*sure]

    def _take_drafted(self, work: Work, outcomes: list[Outcome], sure: list[Line]) -> int:
        """Returns how many guesses came true. The rows after a wrong one were computed for other ids."""
        ids, unsure = work.sequence.ids, self._sampler.grammar is not None
        for accepted, (guess, picked) in enumerate(zip(work.draft, outcomes, strict=True)):
            if self.end or guess != ids[-1]:
                return accepted
            if unsure and (isinstance(picked, SlotError) or ending(self.request, len(ids) + 1, picked.token)):
                return accepted  # the next step comes to the same end, if the grammar gets there
            self.end = self._take(work, picked, self._held if unsure else sure)
        return len(work.draft)

    def _take(self, work: Work, picked: Outcome, lines: list[Line]) -> Reason | SlotError | None:
        """Add its token to the sequence. Returns the end that this is, if any."""
        if isinstance(picked, SlotError):
            return picked
        sequence, token = work.sequence, picked.token
        length = len(sequence.ids)
        if sequence.unrouted is not None:
            lines += self._experts_before(work, length)
        sequence.ids.append(token)
        index = length - self._prompt_length
        lines.append(Token(sequence.slot, index, token))
        if picked.scores is not None:
            lines.append(Logprob(sequence.slot, index, picked.scores))
        if token in self._stop_ids or index + 1 >= self.request.max_new:
            return ending(self.request, length + 1, token)
        return None
