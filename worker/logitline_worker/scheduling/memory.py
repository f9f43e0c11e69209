"""What each running sequence holds of the cache: pages, and on some models window pages and a state.

Pages last, and the other two do not, so a match has two lengths: `stored` positions are in the pages, and the
model can go on from `computed`. Those between are replayed, which writes the same bits to their pages again.
"""

from logitline_worker.backends.interface import Capacity
from logitline_worker.graph.state import PAGE_SIZE, pages_for
from logitline_worker.scheduling.pages import Claim, PagePool
from logitline_worker.scheduling.plan import Plan, Work
from logitline_worker.scheduling.sequence import Sequence, page_table
from logitline_worker.scheduling.shelf import Shelf
from logitline_worker.scheduling.states import States
from logitline_worker.scheduling.windows import Windows


class Memory:
    def __init__(self, capacity: Capacity, window: int = 0, reach: int = 0) -> None:
        self.pool = PagePool(capacity.pages)
        self.windows = Windows(capacity.window_pages, window, reach) if capacity.window_pages else None
        self.states = States(capacity.states, capacity.pages) if capacity.states else None

    @property
    def parts(self) -> dict[str, PagePool | Shelf]:
        """By their names in Capacity."""
        parts: list[PagePool | Shelf | None] = [self.pool]
        parts += [owner.shelf if owner else None for owner in (self.windows, self.states)]
        return {name: part for name, part in zip(Capacity._fields, parts, strict=True) if part}

    def admit(self, sequence: Sequence, plan: Plan, others: int) -> bool:
        """Give it all that a step needs, cached where possible, if there is room beside so many `others`."""
        if self.states and others >= self.states.most_running:
            return False
        # A spare page for each running sequence, or the newcomer would soon be preempted.
        if self.windows:
            shared = [] if self.states else self.pool.match(sequence.ids, sequence.root, sequence.known)[0]
            if not self.windows.has_room(sequence, shared, spare=others):
                return False
        claim = self.pool.claim(sequence.ids, sequence.root, others, sequence.known)
        if claim is None:
            return False
        sequence.pages, sequence.stored, sequence.computed = claim.pages, claim.cached, claim.cached
        sequence.table = page_table([page.number for page in claim.pages])
        sequence.inherited, sequence.published = claim.inherited, claim.cached // PAGE_SIZE
        if claim.copy:
            plan.copies.append(claim.copy)
        if self.states or self.windows:
            self._restore(sequence, claim, plan)
        return True

    def outgrown(self, sequences: list[Sequence]) -> list[Sequence]:
        """Those that may need to `grow`."""
        if self.windows:
            return sequences.copy()
        return [sequence for sequence in sequences if len(sequence.ids) > len(sequence.pages) * PAGE_SIZE]

    def grow(self, sequence: Sequence, drafted: int = 0) -> bool:
        """Returns whether it has the pages for its ids, and for so many more."""
        while len(sequence.pages) * PAGE_SIZE < sequence.wanted + drafted:
            if not self.pool.available:
                return False
            sequence.pages.append(page := self.pool.allocate())
            sequence.table.append(page.number)
        return self.windows is None or self.windows.grow(sequence, drafted)

    def advance(self, work: Work, accepted: int) -> None:
        sequence, states = work.sequence, self.states
        start, end = sequence.computed, work.end + accepted
        in_prompt = work.end - sequence.stored > 1
        if end > sequence.stored:
            sequence.stored = end
        is_snapshot = False
        if states:  # which a step leaves before its draft
            is_snapshot, sequence.lag, end = states.advance(sequence, work.end), accepted, work.end
        sequence.computed = end
        if in_prompt or is_snapshot or sequence.stored // PAGE_SIZE > sequence.published:
            self._publish(sequence, partial=in_prompt or is_snapshot)
        if states and is_snapshot:
            states.keep(sequence)
        if self.windows:
            self.windows.advance(sequence, start)

    def release(self, sequence: Sequence) -> None:
        """What it computed stays in the cache."""
        self._publish(sequence, partial=True)
        if self.states:
            self.states.release(sequence)
        if self.windows:
            self.windows.release(sequence)
        self.pool.release(sequence.pages[sequence.inherited :])
        sequence.known = sequence.pages[: sequence.published]
        sequence.pages, sequence.stored, sequence.computed, sequence.published = [], 0, 0, 0
        sequence.table = page_table()

    def forget(self, sequence: Sequence) -> None:
        """Nothing more will go on from the last snapshot that it left."""
        if self.states:
            self.states.shelf.forget(sequence.snapshot)

    def _restore(self, sequence: Sequence, claim: Claim, plan: Plan) -> None:
        states, windows, matched = self.states, self.windows, claim.matched
        sequence.prompt_end = sequence.wanted
        if sequence.stored >= sequence.wanted and not (sequence.continues and sequence.grows):
            # It only reads logits, for which the pages are enough.
            sequence.saved = sequence.stored
            sequence.start_windows(len(sequence.pages))
            return
        stops = (
            states.stops(sequence) if states else windows.stops(sequence, matched) if windows else iter(())
        )
        sequence.computed = next((stop for stop in stops if not windows or windows.covers(matched, stop)), 0)
        if states:
            has_fallback = 0 < sequence.fallback < sequence.computed
            states.restore(sequence, earlier=[sequence.fallback] if has_fallback else stops)
        if windows:
            plan.window_copies += windows.restore(sequence, matched)

    def _publish(self, sequence: Sequence, partial: bool) -> None:
        """A page that is not full is offered only where others may be waiting, not after every token."""
        full = sequence.stored // PAGE_SIZE
        for index in range(sequence.published, pages_for(sequence.stored) if partial else full):
            tokens = tuple(sequence.ids[index * PAGE_SIZE : min((index + 1) * PAGE_SIZE, sequence.stored)])
            parent = sequence.pages[index - 1] if index else sequence.root
            page = self.pool.publish(sequence.pages[index], parent, tokens)
            sequence.pages[index], sequence.table[index] = page, page.number
        sequence.published = full
