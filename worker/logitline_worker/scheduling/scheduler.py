"""Continuous batching. There are no prefill and decode phases, only positions still to compute."""

from collections import deque
from dataclasses import dataclass, field

from logitline_worker.backends.interface import PageCopy
from logitline_worker.graph.state import PAGE_SIZE, pages_for
from logitline_worker.scheduling.pages import PagePool
from logitline_worker.scheduling.sequence import Sequence

# A sequence waits a step for another's prefix if that saves it at least this many positions.
_WORTH_WAITING = 4
# While others are generating, a step takes this share of the usual prompt tokens, to keep their gaps short.
_SHARED_STEP = 4
# There a prompt token counts once more for each such share of `Budget.attended` that comes before it.
_DEPTHS = 16
# At each token of a beam search, waiting sequences for one in so many slots go before it.
_LET_IN = 8


@dataclass(frozen=True)
class Budget:
    slots: int  # sequences that run at once
    step_tokens: int  # prompt positions a step
    cheap_rows: int  # drafts fill a step up to this many rows
    attended: int = 2**31  # cached positions that a step's generating sequences read, all together

    @property
    def rows(self) -> int:
        """The most that one step computes."""
        return self.slots + self.step_tokens + self.cheap_rows


@dataclass(slots=True)
class Work:
    """One sequence's part of a step."""

    sequence: Sequence
    end: int  # positions up to here are computed, and then the draft's
    scored: range  # positions whose logits are read for prompt logprobs
    samples: bool  # whether the logits of the last position, and of the draft's, are read
    draft: list[int] = field(default_factory=list)


@dataclass(slots=True)
class Plan:
    copies: list[PageCopy] = field(default_factory=list)  # to be done first
    work: list[Work] = field(default_factory=list)


class Scheduler:
    def __init__(self, pool: PagePool, budget: Budget) -> None:
        self.pool, self._budget = pool, budget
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
            self._publish(sequence, partial=True)
            self.pool.release(sequence.pages)
            sequence.pages, sequence.computed, sequence.published, sequence.passed_over = [], 0, 0, 0
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> Plan:
        plan = Plan()
        preempted = self._make_room()
        generating = sum(map(_is_generating, self.running))
        tokens, self._is_shared = self._budget.step_tokens, generating > 0
        if generating:
            tokens = min(tokens, max(tokens // _SHARED_STEP, generating))
        for sequence in self.running:
            tokens -= self._plan(plan, sequence, tokens)
        if not preempted:
            self._admit(plan, tokens)
        self._take_turns(plan)
        self._add_drafts(plan)
        return plan

    def complete(self, work: Work, accepted: int = 0) -> None:
        """Note that a step has run, with `accepted` drafted tokens now among the ids."""
        sequence = work.sequence
        in_prompt = work.end - sequence.computed > 1
        sequence.computed = work.end + accepted
        sequence.unscored = sequence.unscored[len(work.scored) :]
        self._publish(sequence, partial=in_prompt)

    def _make_room(self) -> bool:
        """Give every running sequence the pages for its ids, at the expense of the youngest."""
        before = self.preemptions
        for sequence in self.running.copy():
            while sequence.pages and len(sequence.pages) < pages_for(sequence.wanted):
                if self.pool.available:
                    sequence.pages.append(self.pool.allocate())
                else:
                    self.remove(youngest := self.running[-1])
                    self.add(youngest, first=True)
                    self.preemptions += 1
        return self.preemptions > before

    def _plan(self, plan: Plan, sequence: Sequence, tokens: int) -> int:
        """Returns how many of `tokens` it took. The next token of a generation takes none."""
        if _is_generating(sequence):
            plan.work.append(Work(sequence, sequence.wanted, range(0), samples=True))
            return 0
        if tokens <= 0:
            return 0
        weight = 1 + self._is_shared * (sequence.settled * _DEPTHS // self._budget.attended)
        tokens = max(tokens // weight, 1)
        end = max(min(sequence.wanted, sequence.settled + tokens), sequence.computed)
        unscored = sequence.unscored
        scored = unscored[: max(min(end - unscored.start, tokens), 0)]
        samples = sequence.continues and end == sequence.wanted and len(scored) == len(unscored)
        plan.work.append(Work(sequence, end, scored, samples))
        return weight * max(end - sequence.computed, len(scored))

    def _admit(self, plan: Plan, tokens: int) -> None:
        leaders = [
            sequence for sequence in self.running if sequence.wanted - sequence.settled >= _WORTH_WAITING
        ]
        deferred = []
        while self.waiting and tokens > 0 and len(self.running) < self._budget.slots:
            sequence = self.waiting[0]
            if any(_follows(sequence, leader) for leader in leaders):
                deferred.append(self.waiting.popleft())
                continue
            # A spare page for each running sequence, or the newcomer would soon be preempted.
            claim = self.pool.claim(sequence.ids, sequence.salt, spare=len(self.running))
            if claim is None:
                break
            self.running.append(self.waiting.popleft())
            sequence.pages, sequence.computed = claim.pages, claim.cached
            if sequence.cached is None:
                sequence.cached = claim.cached
            if claim.copy:
                plan.copies.append(claim.copy)
            sequence.recall()
            tokens -= self._plan(plan, sequence, tokens)
            leaders.append(sequence)
        self.waiting.extendleft(reversed(deferred))

    def _take_turns(self, plan: Plan) -> None:
        """Many long sequences would make each step slow for the short ones too, so they take turns."""
        generating = [work.sequence for work in plan.work if _is_generating(work.sequence)]
        room = self._budget.attended
        for sequence in sorted(generating, key=lambda each: each.wanted / (1 + each.passed_over)):
            sequence.passed_over = 0 if room > 0 else sequence.passed_over + 1
            room -= sequence.wanted
        if room < 0:
            plan.work = [work for work in plan.work if not work.sequence.passed_over]

    def _add_drafts(self, plan: Plan) -> None:
        room = self._budget.cheap_rows - sum(work.end - work.sequence.computed for work in plan.work)
        for work in plan.work:
            sequence = work.sequence
            if room <= 0:
                return
            if not (work.samples and sequence.drafter):
                continue
            work.draft = sequence.drafter.draft(sequence.ids, min(room, PAGE_SIZE))
            if len(sequence.pages) < pages_for(work.end + len(work.draft)):
                if self.pool.available:
                    sequence.pages.append(self.pool.allocate())
                else:
                    work.draft = []
            room -= len(work.draft)

    def _publish(self, sequence: Sequence, partial: bool) -> None:
        """A page that is not full is offered only where others may be waiting, not after every token."""
        full = sequence.computed // PAGE_SIZE
        for index in range(sequence.published, pages_for(sequence.computed) if partial else full):
            tokens = tuple(sequence.ids[index * PAGE_SIZE : min((index + 1) * PAGE_SIZE, sequence.computed)])
            parent = sequence.pages[index - 1] if index else sequence.salt
            sequence.pages[index] = self.pool.publish(sequence.pages[index], parent, tokens)
        sequence.published = full


def _is_generating(sequence: Sequence) -> bool:
    return sequence.continues and not sequence.unscored and sequence.wanted - sequence.computed <= 1


def _follows(sequence: Sequence, leader: Sequence) -> bool:
    """Whether `leader` is about to do work that `sequence` needs too."""
    same_question = sequence.question is not None and sequence.question == leader.question
    start = leader.settled if same_question and sequence.unscored.start <= leader.settled else leader.computed
    end = start + _WORTH_WAITING
    return (
        end <= leader.wanted
        and sequence.salt == leader.salt
        and sequence.ids[start:end] == leader.ids[start:end]
        and sequence.ids[:start] == leader.ids[:start]
    )
