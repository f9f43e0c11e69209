"""Which grammars are compiled next, and which stay compiled. None of it changes a reply."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter

from logitline_protocol.lines import GrammarKind
from logitline_worker.sampling.grammars.channel import Channel
from logitline_worker.sampling.grammars.tasks import Compilation, Lane

_KEPT, _KEPT_BYTES = 16, 128 << 20  # of compiled grammars that no sequence has
_COSTLY_BYTES = 16 << 20
_PROCESS_BYTES = 2 << 20  # what a fork takes without growing
# For the grammars that sequences have. Cheap and costly ones each get so much, and never wait for the other.
_ROOM_BYTES = 1 << 30

_Order = Callable[[Sequence[Compilation]], Compilation]


class Compilations:
    """Waiting for room cannot deadlock: a sequence takes no slot and no page until its grammar has room."""

    def __init__(self, fork_root: Callable[[int], Channel]) -> None:
        self._fork_root = fork_root
        self._known: dict[tuple[GrammarKind, str], Compilation] = {}  # least recently used first
        self._users: Counter[Compilation] = Counter()
        # A BGEN does not say which request it is of, so no one order keeps a request's many grammars from
        # standing before another's. The oldest, the newest and the shortest take turns.
        orders: list[_Order] = [itemgetter(0), itemgetter(-1), _shortest]
        self._orders = itertools.cycle(orders)

    def __iter__(self) -> Iterator[Compilation]:
        """Those that sequences have, oldest first."""
        return iter(self._users)

    def take(self, kind: GrammarKind, source: str) -> Compilation:
        compilation = self._known.pop((kind, source), None)
        if compilation and (compilation.failed_by_chance or self._keeps_others_waiting(compilation)):
            self._close_if_dropped(compilation)
            compilation = None
        compilation = self._known[kind, source] = compilation or Compilation(kind, source, self._fork_root)
        self._users[compilation] += 1
        return compilation

    def give_back(self, compilation: Compilation) -> None:
        self._users[compilation] -= 1
        if not self._users[compilation]:
            del self._users[compilation]
            self._close_if_dropped(compilation)
            self._forget_unused()

    def next_of(self, waiting: Sequence[Compilation], lane: Lane) -> Compilation | None:
        """None while there is no room. One whose process was killed has kept its own."""
        costly = lane is Lane.SLOW_COMPILE
        if not self._has_room(costly):
            return next((compilation for compilation in waiting if compilation.held), None)
        return waiting[0] if costly else next(self._orders)(waiting)

    def tried(self, compilation: Compilation) -> None:
        """Its process has answered or died. Only now is its size known."""
        if compilation.compiled and not compilation.held:
            found_costly = compilation.grown > _COSTLY_BYTES and not compilation.costly
            compilation.costly |= found_costly
            if found_costly and not self._has_room(costly=True):
                compilation.close()
            else:
                compilation.held = compilation.grown + _PROCESS_BYTES
        self._close_if_dropped(compilation)
        self._forget_unused()

    def _has_room(self, costly: bool) -> bool:
        return sum(each.held for each in self._users if each.costly == costly) < _ROOM_BYTES

    def _keeps_others_waiting(self, compilation: Compilation) -> bool:
        """A steady flow of new sequences must not let it hold its room for ever, so they queue too."""
        if compilation.grown <= _COSTLY_BYTES or self._has_room(costly=True):
            return False
        return any(each.lane is Lane.SLOW_COMPILE and not each.held for each in self._users)

    def _close_if_dropped(self, compilation: Compilation) -> None:
        if self._is_unused(compilation) and self._known.get(compilation.key) is not compilation:
            compilation.close()

    def _is_unused(self, compilation: Compilation) -> bool:
        return compilation not in self._users and not compilation.compiling

    def _forget_unused(self) -> None:
        kept = size = 0
        for compilation in reversed([*filter(self._is_unused, self._known.values())]):
            settled = compilation.compiled or (compilation.failure and not compilation.failed_by_chance)
            if settled and kept < _KEPT and size + compilation.grown <= _KEPT_BYTES:
                kept, size = kept + 1, size + compilation.grown
            else:
                self._known.pop(compilation.key).close()


def _shortest(waiting: Sequence[Compilation]) -> Compilation:
    return min(waiting, key=lambda compilation: len(compilation.key[1]))
