"""The recurrent states of running sequences, and the snapshots among them.

A state belongs to one position, and is too large to keep for every page. A snapshot is never a copy: it is a
state that a step left, and that the next step reads but does not write.
"""

from collections.abc import Hashable, Iterable, Iterator
from itertools import islice

from logitline_worker.graph.state import PAGE_SIZE
from logitline_worker.scheduling.sequence import Sequence
from logitline_worker.scheduling.shelf import Shelf

# A fork costs a step of its own, which is about as much as replaying this many positions.
WORTH_A_FORK = 8
_LEAST_PAGES_APART = 4


class States:
    def __init__(self, total: int, pages: int) -> None:
        self.shelf = Shelf(total)
        # Each may read one state and write another, and there is still room for a snapshot.
        self.most_running = (total - 1) // 2
        # So a long sequence takes the same share of the states as of the pages.
        self._interval = max(pages // total, _LEAST_PAGES_APART) * PAGE_SIZE

    def stops(self, sequence: Sequence) -> Iterator[int]:
        """The positions among its stored ones that have a snapshot, nearest first."""
        return (stop for stop in range(sequence.stored, 0, -1) if self.shelf.find(_key(sequence, stop)))

    def restore(self, sequence: Sequence, earlier: Iterable[int]) -> None:
        """Hold the snapshot at `computed`. The first of the `earlier` stops is renewed, to fall back on."""
        sequence.saved = sequence.computed
        for stop in islice(earlier, 1):
            if fallback := self.shelf.find(_key(sequence, stop)):
                self.shelf.release(self.shelf.use(fallback))
        if sequence.computed and (snapshot := self.shelf.find(_key(sequence, sequence.computed))):
            sequence.state = self.shelf.use(snapshot)

    def stop_at_fork(self, sequence: Sequence, end: int, waiting: Iterable[Sequence]) -> int:
        """Where a step that could go to `end` stops: at the end of the match, or of what others share."""
        first = max(sequence.computed + 1, sequence.saved + WORTH_A_FORK)
        if first > end:
            return end
        ids = sequence.ids
        forks, common = [sequence.stored] if sequence.stored >= first else [], ids[:first]
        for other in waiting:
            if other.root == sequence.root and other.ids[:first] == common:
                pairs = enumerate(zip(ids[first : end + 1], other.ids[first : end + 1], strict=False), first)
                forks.append(next((place for place, (a, b) in pairs if a != b), len(other.ids)))
        sequence.fork = min(forks, default=0)
        return min(end, sequence.fork or end)

    def aim(self, sequence: Sequence) -> None:
        """Choose the state that this step writes."""
        state = sequence.state
        in_place = state and state.key is None and state.users == 1
        sequence.target = state if in_place else self.shelf.allocate()

    def advance(self, sequence: Sequence, end: int) -> bool:
        """Note that a step has reached `end`. Returns whether its state deserves to be a snapshot."""
        source, target, sequence.target = sequence.state, sequence.target, None
        moved = end > sequence.computed
        if target is not source and (spare := source if moved else target):
            self.shelf.release(spare)
        if not moved:
            return False
        sequence.state = target
        return end in (sequence.fork, sequence.prompt_end) or end - sequence.saved >= self._interval

    def keep(self, sequence: Sequence) -> None:
        """Its pages must have been published."""
        key, sequence.saved = _key(sequence, sequence.computed), sequence.computed
        if twin := self.shelf.find(key):
            self.shelf.release(self.shelf.use(twin))
        elif sequence.state:
            self.shelf.keep(sequence.state, key)
            sequence.snapshot = sequence.state

    def release(self, sequence: Sequence) -> None:
        """Its state stays as a snapshot, unless a step that was not completed may have written to it."""
        state, target = sequence.state, sequence.target
        if state and state is not target and sequence.computed > sequence.saved:
            self.keep(sequence)
        for unit in {state: None, target: None}:
            if unit:
                self.shelf.release(unit)
        sequence.state, sequence.target, sequence.fork, sequence.lag = None, None, 0, 0


def _key(sequence: Sequence, position: int) -> Hashable:
    """By the full page before it, since a page that is not full may be copied or give way to its twin."""
    index = (position - 1) // PAGE_SIZE
    parent = sequence.pages[index - 1] if index else sequence.root
    return parent, *sequence.ids[index * PAGE_SIZE : position]
