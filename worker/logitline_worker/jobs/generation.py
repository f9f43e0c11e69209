"""A slot that samples one sequence."""

from logitline_protocol.lines import Begin, Logprob, SlotLine, Token
from logitline_worker.jobs.job import Job, ending
from logitline_worker.sampling.pick import Outcome, Pick, SlotError
from logitline_worker.sampling.sampler import Sampler
from logitline_worker.scheduling.drafts import Drafter
from logitline_worker.scheduling.scheduler import Scheduler, Work


class Generation(Job):
    def __init__(self, request: Begin, scheduler: Scheduler, sampler: Sampler) -> None:
        super().__init__(request, scheduler, continues=True)
        self._sampler = sampler
        if request.max_new > 1:
            self._first.drafter = Drafter(self._prompt_length + request.max_new)

    def _next_picks(self, work: Work) -> list[Pick]:
        picks = self._sampler.picks(work.sequence.ids, work.draft)
        del work.draft[len(picks) - 1 :]
        return picks

    def _advance(self, work: Work, outcomes: list[Outcome]) -> list[SlotLine]:
        slot, ids = self.request.slot, work.sequence.ids
        lines: list[SlotLine] = []
        accepted = 0
        for picked in outcomes:
            if isinstance(picked, SlotError):
                self.end = picked
                break
            index = len(ids) - self._prompt_length
            ids.append(picked.token)
            lines.append(Token(slot, index, picked.token))
            if picked.scores:
                lines.append(Logprob(slot, index, picked.scores))
            self.end = ending(self.request, ids)
            # The rows after a wrong guess were computed for other ids.
            if self.end or work.draft[accepted : accepted + 1] != [picked.token]:
                break
            accepted += 1
        self._generated += accepted + 1
        self._scheduler.complete(work, accepted)
        return lines
