"""A pool of states, or of window pages. One that nobody uses stays under its key until the room is needed."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Unit:
    number: int
    users: int = 1
    key: Hashable | None = None  # by which others find it
    found: bool = False  # whether one has, since it was last spared
    filled: int = 0  # positions, of a window page


class Shelf:
    def __init__(self, total: int) -> None:
        self.total = total
        # A stack, so that memory which was never needed is never touched.
        self.free = list(reversed(range(total)))
        self._idle: OrderedDict[Unit, None] = OrderedDict()  # oldest first
        self._kept: dict[Hashable, Unit] = {}

    @property
    def available(self) -> int:
        return len(self.free) + len(self._idle)

    def allocate(self) -> Unit:
        """What has served another sequence is spared once, so it outlasts a flood of what never will."""
        while not self.free:
            oldest = next(iter(self._idle))
            if oldest.found:
                oldest.found = False
                self._idle.move_to_end(oldest)
            else:
                self.forget(oldest)
        return Unit(self.free.pop())

    def find(self, key: Hashable) -> Unit | None:
        return self._kept.get(key)

    def use(self, unit: Unit) -> Unit:
        unit.users, unit.found = unit.users + 1, True
        self._idle.pop(unit, None)
        return unit

    def release(self, unit: Unit) -> None:
        unit.users -= 1
        if unit.users:
            return
        if unit.key is None:
            self.free.append(unit.number)
        else:
            self._idle[unit] = None

    def keep(self, unit: Unit, key: Hashable) -> None:
        """Offer a unit that is in use to others, in place of any under that key."""
        self.forget(unit)
        self.forget(self.find(key))
        unit.key, self._kept[key] = key, unit

    def forget(self, unit: Unit | None) -> None:
        """Those who use it may go on."""
        if unit is None or unit.key is None:
            return
        del self._kept[unit.key]
        unit.key = None
        if not unit.users:
            del self._idle[unit]
            self.free.append(unit.number)

    def flush(self) -> None:
        for unit in list(self._idle):
            self.forget(unit)
        self.free.sort(reverse=True)
