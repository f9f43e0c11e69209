"""A worker without weights. A position in the cache, or a state, holds a hash of the prefix that made it."""

import random
from itertools import accumulate

from logitline_worker.backends.interface import Capacity
from logitline_worker.graph.state import PAGE_SIZE
from logitline_worker.scheduling.drafts import Drafter
from logitline_worker.scheduling.memory import Memory
from logitline_worker.scheduling.pages import Root
from logitline_worker.scheduling.plan import Budget
from logitline_worker.scheduling.scheduler import Scheduler
from logitline_worker.scheduling.sequence import Sequence, forks


def _prefixes(root, ids):
    return list(accumulate(ids, lambda before, token: hash((before, token)), initial=hash(root)))[1:]


def _next_token(ids):
    """A loop with a break now and then, so that drafts come true in part."""
    return (ids[-1] + 1 + (len(ids) % 13 == 0)) % 3


class Simulation:
    """With a `mishaps` rate, a step's work waits for a mask, or fails before or after it has run."""

    def __init__(self, pages=64, window_pages=0, states=0, *, window=0, mishaps=0, **budget):
        self.budget = Budget(**{"slots": 8, "step_tokens": 64, "cheap_rows": 0} | budget)
        self.memory = Memory(Capacity(pages, window_pages, states), window, self.budget.reach)
        self.scheduler = Scheduler(self.memory, self.budget)
        self.window, self._mishaps, self._rng = window, mishaps, random.Random(0)
        self._pages, self._window_pages, self._states, self._left = {}, {}, {}, {}
        self.computed = self.steps = self.state_copies = 0

    def add(self, ids, new=1, salt=""):
        sequence = Sequence(0, list(ids), Root(salt), continues=new > 0, grows=new > 1)
        if new > 1:
            sequence.drafter = Drafter(len(sequence.ids) + new)
        self._left[sequence] = new
        self.scheduler.add(sequence)
        return sequence

    def fork(self, ended, choices):
        children = forks(ended, choices)
        self._left |= dict.fromkeys(children, 1)
        self.scheduler.add_beams(children)
        return children

    def flush(self):
        contents = {"pages": self._pages, "window_pages": self._window_pages, "states": self._states}
        for name, part in self.memory.parts.items():
            part.flush()
            for number in part.free:
                contents[name].pop(number, None)

    def step(self):
        plan = self.scheduler.schedule()
        assert sum(w.end - w.sequence.computed + len(w.draft) for w in plan.work) <= self.budget.rows
        for pages, copies in (self._pages, plan.copies), (self._window_pages, plan.window_copies):
            for source, target, positions in copies:
                pages[target] = {offset: pages[source][offset] for offset in range(positions)}
        for work in plan.work:
            if work.samples and self._by_mishap():
                work.end, work.samples, work.draft = max(work.end - 1, work.sequence.computed), False, []
        run = [work for work in plan.work if not self._by_mishap()]
        self._run(run)
        for work in plan.work:
            if work not in run or self._by_mishap():
                self.scheduler.remove(work.sequence)
            else:
                self._accept(work)
        self.steps += 1
        return plan

    def finish(self):
        while self.scheduler.running or self.scheduler.waiting:
            assert self.step().work
        for part in self.memory.parts.values():
            assert part.available == part.total

    def _by_mishap(self):
        return self._rng.random() < self._mishaps

    def _run(self, works):
        """All write before any reads, since a pass gives its spans no order."""
        truths = [_prefixes(w.sequence.root, w.sequence.ids[: w.end] + w.draft) for w in works]
        extended = [
            (w, truth) for w, truth in zip(works, truths, strict=True) if truth[w.sequence.computed :]
        ]
        for work, truth in extended:
            sequence = work.sequence
            for position in range(sequence.computed, len(truth)):
                for page in self._page(sequence, position), self._window_page(sequence, position):
                    page[position % PAGE_SIZE] = truth[position]
                self.computed += 1
        for work, truth in zip(works, truths, strict=True):
            assert [self._page(work.sequence, p)[p % PAGE_SIZE] for p in range(len(truth))] == truth
        for work, truth in extended if self.window else ():
            for position in range(max(work.sequence.computed + 1 - self.window, 0), len(truth)):
                assert self._window_page(work.sequence, position)[position % PAGE_SIZE] == truth[position]
        if self.memory.states:
            self._carry(extended)

    def _carry(self, extended):
        touched = [
            number for work, _ in extended for number in {work.sequence.state, work.sequence.target} if number
        ]
        for work, truth in extended:
            source, target, start = work.sequence.state, work.sequence.target, work.sequence.computed
            assert work.end > start and [unit.number for unit in touched].count(target.number) == 1
            assert (source and self._states[source.number]) == (truth[start - 1] if start else None)
            self._states[target.number] = truth[work.end - 1]
            self.state_copies += source is not None and source is not target

    def _accept(self, work):
        sequence, accepted = work.sequence, 0
        if work.samples:
            for accepted, guess in enumerate([*work.draft, None]):  # noqa: B007
                sequence.ids.append(_next_token(sequence.ids))
                self._left[sequence] -= 1
                if guess != sequence.ids[-1]:
                    break
        self.scheduler.complete(work, accepted)
        if not self._left[sequence] and (sequence.continues or sequence.computed >= sequence.wanted):
            self.scheduler.remove(sequence)

    def _page(self, sequence, position):
        return self._pages.setdefault(sequence.table[position // PAGE_SIZE], {})

    def _window_page(self, sequence, position):
        if not self.window:
            return {}
        index = position // PAGE_SIZE
        assert index >= sequence.first_window
        return self._window_pages.setdefault(sequence.window_table[index], {})
