"""A slot that samples one sequence."""

from logitline_protocol.lines import Begin, Experts, Logprob, SlotLine, Token
from logitline_worker.jobs.job import Job, ending
from logitline_worker.sampling.pick import Outcome, Pick, SlotError
from logitline_worker.sampling.sampler import Sampler
from logitline_worker.scheduling.drafts import Drafter
from logitline_worker.scheduling.plan import Work
from logitline_worker.scheduling.scheduler import Scheduler


class Generation(Job):
    """Under a grammar, a token drawn after a drafted one is held back until the grammar's own walk has passed
    it, which is by the next step. It may turn out that the grammar fails before it.
    """

    def __init__(self, request: Begin, scheduler: Scheduler, sampler: Sampler) -> None:
        super().__init__(request, scheduler, continues=True)
        self._sampler = sampler
        self._held: list[Token | Logprob | Experts] = []
        if request.max_new > 1:
            self._first.drafter = Drafter(self._prompt_length + request.max_new)

    def prepare(self, work: Work) -> None:
        if work.samples:
            self._sampler.prepare(work.sequence.ids, work.draft)

    def picks(self, work: Work) -> list[Pick]:
        grammar = self._sampler.grammar
        if work.samples and grammar and not grammar.ready:
            # All but the last position is computed now, so that a later step has only one row to add.
            work.end, work.samples, work.draft = max(work.end - 1, work.sequence.computed), False, []
        return super().picks(work)

    def last_lines(self) -> list[SlotLine]:
        grammar = self._sampler.grammar
        return [line for line in self._held if grammar and self._index_of(line) < grammar.passed]

    def _index_of(self, line: Token | Logprob | Experts) -> int:
        """Of the token that it belongs to."""
        return line.position + 1 - self._prompt_length if isinstance(line, Experts) else line.index

    def _next_picks(self, work: Work) -> list[Pick]:
        picks = self._sampler.picks(work.sequence.ids, work.draft)
        del work.draft[len(picks) - 1 :]
        return picks

    def _advance(self, work: Work, outcomes: list[Outcome]) -> list[SlotLine]:
        slot, ids = self.request.slot, work.sequence.ids
        sure, self._held = self._held, []
        accepted = 0
        for row, picked in enumerate(outcomes):
            unsure = row > 0 and self._sampler.grammar is not None
            end = (
                picked if isinstance(picked, SlotError) else ending(self.request, len(ids) + 1, picked.token)
            )
            if unsure and end:  # the next step comes to the same end, if the grammar gets there
                break
            accepted, self.end = row, end
            if isinstance(picked, SlotError):
                break
            index, lines = len(ids) - self._prompt_length, self._held if unsure else sure
            lines += self._experts_before(work, len(ids))
            ids.append(picked.token)
            lines.append(Token(slot, index, picked.token))
            if picked.scores:
                lines.append(Logprob(slot, index, picked.scores))
            # The rows after a wrong guess were computed for other ids.
            if end or work.draft[row : row + 1] != [picked.token]:
                break
        self._generated += sum(isinstance(line, Token) for line in sure)
        self._scheduler.complete(work, accepted)
        return [*sure]
