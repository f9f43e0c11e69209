"""Continuous batching. There are no prefill and decode phases, only positions still to compute."""

from collections import deque
from itertools import islice

from logitline_worker.graph.state import PAGE_SIZE
from logitline_worker.scheduling.memory import Memory
from logitline_worker.scheduling.plan import Budget, Plan, Work
from logitline_worker.scheduling.sequence import Sequence
from logitline_worker.scheduling.states import WORTH_A_FORK

# A sequence waits a step for another's prefix if that saves it at least this many positions.
_WORTH_WAITING = 4
# Beside streams, a prompt token counts once more for each such share of `Budget.attended` before it.
_DEPTHS = 16
# At each token of a beam search, waiting sequences for one in so many slots go before it.
_LET_IN = 8
_NO_POSITIONS = range(0)


class Scheduler:
    def __init__(self, memory: Memory, budget: Budget) -> None:
        self.memory, self._budget, self._states = memory, budget, memory.states
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self._is_shared = False  # whether streams wait for the step that is being planned

    def add(self, sequence: Sequence, *, first: bool = False) -> None:
        self.waiting.insert(0 if first else len(self.waiting), sequence)

    def add_beams(self, beams: list[Sequence]) -> None:
        """Nearly first. A search as wide as the slots would otherwise let nobody in until its end."""
        place = min(len(self.waiting), self._budget.slots // _LET_IN)
        self.waiting.rotate(-place)
        self.waiting.extendleft(reversed(beams))
        self.waiting.rotate(place)

    def remove(self, sequence: Sequence) -> None:
        """In any state, also when it is already gone. What it computed stays in the cache."""
        if sequence.pages:
            self.running.remove(sequence)
            self.memory.release(sequence)
            sequence.passed_over = 0
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> Plan:
        plan = Plan()
        preempted = self._make_room()
        generating = _generating(self.running)
        tokens, self._is_shared = self._budget.step_tokens, bool(generating)
        if generating:
            tokens = min(tokens, max(int(tokens * self._budget.share_beside_streams), len(generating)))
        for sequence in self.running:
            if (work := generating.get(sequence)) is not None:
                plan.work.append(work)
            else:
                tokens -= self._plan(plan, sequence, tokens)
        if self.waiting and not preempted:
            self._admit(plan, tokens, generating)
        self._take_turns(plan, generating)
        self._add_drafts(plan)
        if self._states:
            for work in plan.work:
                if work.end > work.sequence.computed:
                    self._states.aim(work.sequence)
        return plan

    def complete(self, work: Work, accepted: int = 0) -> None:
        """Note that a step has run, with `accepted` drafted tokens now among the ids."""
        if work.scored:
            work.sequence.unscored = work.sequence.unscored[len(work.scored) :]
        self.memory.advance(work, accepted)

    def _make_room(self) -> bool:
        """Give every running sequence the pages for its ids, at the expense of the youngest."""
        before = self.preemptions
        for sequence in self.memory.outgrown(self.running):
            while sequence.pages and not self.memory.grow(sequence):
                self.remove(youngest := self.running[-1])
                self.add(youngest, first=True)
                self.preemptions += 1
        return self.preemptions > before

    def _plan(self, plan: Plan, sequence: Sequence, tokens: int) -> int:
        """For one that is not generating. Returns how many of `tokens` it took."""
        if tokens <= 0:
            return 0
        weight = 1 + self._is_shared * (sequence.settled * _DEPTHS // self._budget.attended)
        tokens = max(tokens // weight, 1)
        end = max(min(sequence.wanted, sequence.settled + tokens), sequence.computed)
        if self._states:
            end = self._states.stop_at_fork(sequence, end, islice(self.waiting, self._budget.slots))
        unscored = sequence.unscored
        scored = unscored[: max(min(end - unscored.start, tokens), 0)]
        samples = sequence.continues and end == sequence.wanted and len(scored) == len(unscored)
        plan.work.append(Work(sequence, end, scored, samples))
        return weight * max(end - sequence.computed, len(scored))

    def _admit(self, plan: Plan, tokens: int, generating: dict[Sequence, Work]) -> None:
        """Adds to `generating` those that find all but their last position in the cache."""
        if len(self.running) >= self._budget.slots:
            return
        least = 1 if self._states else _WORTH_WAITING
        leaders = [sequence for sequence in self.running if sequence.wanted - sequence.settled >= least]
        deferred = []
        while self.waiting and tokens > 0 and len(self.running) < self._budget.slots:
            sequence = self.waiting[0]
            if any(self._follows(sequence, leader) for leader in leaders):
                deferred.append(self.waiting.popleft())
                continue
            if not self.memory.admit(sequence, plan, others=len(self.running)):
                break
            self.running.append(self.waiting.popleft())
            if sequence.cached is None:
                sequence.cached = sequence.computed
            sequence.recall()
            if next_token := _generating([sequence]):
                generating |= next_token
                plan.work += next_token.values()
            else:
                tokens -= self._plan(plan, sequence, tokens)
            leaders.append(sequence)
        self.waiting.extendleft(reversed(deferred))

    def _follows(self, sequence: Sequence, leader: Sequence) -> bool:
        """Whether `leader` is about to do work that `sequence` needs too."""
        same_question = sequence.question is not None and sequence.question == leader.question
        start = (
            leader.settled if same_question and sequence.unscored.start <= leader.settled else leader.computed
        )
        end, last = start + _WORTH_WAITING, leader.wanted
        if self._states and start == leader.computed:  # only a snapshot would save it anything
            end, last = max(start + 1, leader.saved + WORTH_A_FORK), leader.prompt_end
        return (
            end <= last
            and sequence.root == leader.root
            and sequence.ids[start:end] == leader.ids[start:end]
            and sequence.ids[:start] == leader.ids[:start]
        )

    def _take_turns(self, plan: Plan, generating: dict[Sequence, Work]) -> None:
        """Many long sequences would make each step slow for the short ones too, so they take turns."""
        room = self._budget.attended
        if sum([work.end for work in generating.values()]) <= room:
            for sequence in generating:
                sequence.passed_over = 0
            return
        for sequence in sorted(generating, key=lambda each: each.wanted / (1 + each.passed_over)):
            sequence.passed_over = 0 if room > 0 else sequence.passed_over + 1
            room -= sequence.wanted
        if room < 0:
            plan.work = [work for work in plan.work if not work.sequence.passed_over]
            for sequence in generating:
                if sequence.passed_over and sequence.lag:
                    # Only this step had rows to spare for its lag, which now counts as a prompt's positions.
                    sequence.passed_over = sequence.lag = 0

    def _add_drafts(self, plan: Plan) -> None:
        room = self._budget.cheap_rows - sum([work.end - work.sequence.computed for work in plan.work])
        for work in plan.work:
            sequence = work.sequence
            if room <= 0:
                return
            if not (work.samples and sequence.drafter):
                continue
            if self._states and work.end == sequence.computed:  # a step leaves a state after a sure row
                continue
            work.draft = sequence.drafter.draft(sequence.ids, min(room, PAGE_SIZE))
            if work.draft and not self.memory.grow(sequence, len(work.draft)):
                work.draft = []
            room -= len(work.draft)


def _generating(sequences: list[Sequence]) -> dict[Sequence, Work]:
    """Those that need only their next token, which takes none of a step's prompt tokens."""
    return {
        sequence: Work(sequence, end, _NO_POSITIONS, True)
        for sequence in sequences
        if (end := len(sequence.ids)) - sequence.computed <= 1 + sequence.lag
        and sequence.continues
        and not sequence.unscored
    }
