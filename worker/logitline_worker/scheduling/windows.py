"""The pages of sliding-window layers. A sequence holds only those from the start of its window on.

The cache keeps a window page under the page of the same positions, so the one tree finds both.
"""

from collections.abc import Iterator

from logitline_worker.backends.interface import PageCopy
from logitline_worker.graph.state import PAGE_SIZE, pages_for
from logitline_worker.scheduling.pages import Page
from logitline_worker.scheduling.sequence import Sequence
from logitline_worker.scheduling.shelf import Shelf, Unit


def most_window_pages(window: int, reach: int) -> int:
    """That one sequence holds, if a step computes up to `reach` of its positions."""
    return pages_for(window + reach) + 1


class Windows:
    """`matched` are the cached pages in which a newcomer's stored positions were found."""

    def __init__(self, total: int, window: int, reach: int) -> None:
        self.shelf = Shelf(total)
        self._window, self._reach = window, reach

    def has_room(self, sequence: Sequence, shared: list[Page], spare: int) -> bool:
        """It will go on from the end of the `shared` full pages or later, if their window is in the cache."""
        needed = min(pages_for(len(sequence.ids)), most_window_pages(self._window, self._reach))
        if self.covers(shared, end := len(shared) * PAGE_SIZE):
            units = map(self.shelf.find, shared[self._first(end + PAGE_SIZE) :])
            needed -= sum(unit.users > 0 for unit in units if unit)
        return needed + spare <= self.shelf.available

    def stops(self, sequence: Sequence, matched: list[Page]) -> Iterator[int]:
        """The positions among its stored ones at which a window page ends, nearest first."""
        for index in reversed(range(len(matched))):
            if unit := self.shelf.find(matched[index]):
                yield min(index * PAGE_SIZE + unit.filled, sequence.stored)

    def covers(self, matched: list[Page], position: int) -> bool:
        """Whether all that `position` sees before itself is in the cache."""
        for index in reversed(range(self._first(position), pages_for(position))):
            unit = self.shelf.find(matched[index])
            if unit is None or unit.filled < min(position - index * PAGE_SIZE, PAGE_SIZE):
                return False
        return True

    def restore(self, sequence: Sequence, matched: list[Page]) -> list[PageCopy]:
        """Hold the window of `computed`, which is covered, and pages for a step. Returns what to copy."""
        sequence.start_windows(first := self._first(sequence.computed))
        last, copies = pages_for(sequence.computed) - 1, []
        for index in range(first, last + 1):
            unit = self.shelf.find(matched[index])
            assert unit
            if matched[index] is sequence.pages[index]:
                sequence.add_window(self.shelf.use(unit))
            else:  # the last, whose page was copied too
                sequence.add_window(target := self.shelf.allocate())
                copies.append(PageCopy(unit.number, target.number, sequence.computed % PAGE_SIZE))
        self.grow(sequence)
        return copies

    def grow(self, sequence: Sequence, drafted: int = 0) -> bool:
        """Returns whether it has the pages for all that a step may compute."""
        end = min(sequence.wanted + drafted, sequence.computed + self._reach)
        while sequence.first_window + len(sequence.windows) < pages_for(end):
            if not self.shelf.available:
                return False
            sequence.add_window(self.shelf.allocate())
        return True

    def advance(self, sequence: Sequence, start: int) -> None:
        """Offer the positions from `start` to `computed`, and give up the pages behind the window."""
        windows, first = sequence.windows, sequence.first_window
        for index in range(max(start // PAGE_SIZE, first), pages_for(sequence.computed)):
            unit = windows[index - first]
            unit.filled = max(unit.filled, min(sequence.computed - index * PAGE_SIZE, PAGE_SIZE))
            unit = self._offer(unit, sequence.pages[index])
            windows[index - first], sequence.window_table[index] = unit, unit.number
        while sequence.first_window < self._first(sequence.computed):
            self.shelf.release(windows.pop(0))
            sequence.first_window += 1

    def release(self, sequence: Sequence) -> None:
        """Its pages must have been published."""
        for unit in reversed(sequence.windows):
            if isinstance(unit.key, Page) and unit.key.parent is None:
                self.shelf.forget(unit)
            self.shelf.release(unit)
        sequence.start_windows(0)

    def _first(self, position: int) -> int:
        """The first page that `position` sees."""
        return max(position + 1 - self._window, 0) // PAGE_SIZE

    def _offer(self, unit: Unit, page: Page) -> Unit:
        """Returns the window page to use in its place."""
        twin = self.shelf.find(page)
        if twin is unit:
            return unit
        if twin is None or twin.filled < unit.filled:
            self.shelf.keep(unit, page)
        elif twin.filled == PAGE_SIZE:
            self.shelf.forget(unit)
            self.shelf.release(unit)
            return self.shelf.use(twin)
        return unit
