"""A slot that samples one sequence."""

from logitline_protocol.lines import Begin, Logprob, SlotLine, Token
from logitline_worker.jobs.job import Job, ending, succeeded
from logitline_worker.sampling.pick import Outcome, Pick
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
        ids = work.sequence.ids
        if work.draft:
            stops = (index for index, token in enumerate(work.draft) if token in self.request.params.stop_ids)
            work.draft = self._sampler.viable(ids, work.draft[: next(stops, len(work.draft))])
        return self._sampler.picks(ids, work.draft)

    def _advance(self, work: Work, outcomes: list[Outcome]) -> list[SlotLine]:
        slot, ids = self.request.slot, work.sequence.ids
        lines: list[SlotLine] = []
        accepted = 0
        for outcome in outcomes:
            picked, index = succeeded(outcome), len(ids) - self._prompt_length
            ids.append(picked.token)
            lines.append(Token(slot, index, picked.token))
            if picked.scores:
                lines.append(Logprob(slot, index, picked.scores))
            self.reason = ending(self.request, ids)
            # The rows after a wrong guess were computed for other ids.
            if self.reason or work.draft[accepted : accepted + 1] != [picked.token]:
                break
            accepted += 1
        self._generated += accepted + 1
        self._scheduler.complete(work, accepted)
        return lines
