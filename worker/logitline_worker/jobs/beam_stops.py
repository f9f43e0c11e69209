"""Finds stop strings in beams, at a cost for each beam and candidate that does not grow with the stops."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

# A beam's state in the reply's text, and in the text that also spells the special tokens that stops name.
Begun = tuple[int, int]
NOT_BEGUN: Begun = 0, 0


class BeamStops:
    def __init__(self, stops: Sequence[str], spelled: list[bytes], specials: dict[str, int]) -> None:
        """`spelled` gives each id's bytes, which are none for a special token that is skipped."""
        everything = "\0".join(stops)
        named = [name for name, token in specials.items() if not spelled[token] and name in everything]
        self._spelled = spelled
        self._names = {specials[name]: name.encode() for name in named}
        self._all = _Automaton(stops)
        self._naming = _Automaton(stop for stop in stops if any(name in stop for name in named))

    def completes(self, begun: Begun, token: int) -> bool:
        text = self._spelled[token]
        return self._all.finds(begun[0], text) or self._naming.finds(begun[1], self._names.get(token, text))

    def after(self, begun: Begun, token: int) -> Begun:
        text = self._spelled[token]
        return self._all.after(begun[0], text), self._naming.after(begun[1], self._names.get(token, text))


class _Automaton:
    """Aho and Corasick's, built only as far as texts lead.

    A state stands for the longest end of the text that begins a stop, and 0 for none.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self._ends_stop = [False]
        # By state and byte, where they differ from state 0's.
        self._moves: dict[int, dict[int, int]] = {0: {}}
        # The length of its text, the stops that begin with it, and the state of its next shorter end.
        self._unbuilt: dict[int, tuple[int, list[bytes], int]] = {}
        self._first_moves: dict[int, int] = {}
        self._first_moves = self._longer(0, [stop.encode() for stop in stops], 0)

    def finds(self, state: int, text: bytes) -> bool:
        return any(self._ends_stop[state := self._move(state, byte)] for byte in text)

    def after(self, state: int, text: bytes) -> int:
        for byte in text:
            state = self._move(state, byte)
        return state

    def _move(self, state: int, byte: int) -> int:
        if state in self._unbuilt:
            self._build(state)
        return self._moves[state].get(byte) or self._first_moves.get(byte, 0)

    def _build(self, state: int) -> None:
        chain = []
        while state in self._unbuilt:
            length, stops, shorter = self._unbuilt.pop(state)
            chain.append((state, length, stops, shorter))
            state = shorter
        for state, length, stops, shorter in reversed(chain):
            self._moves[state] = self._moves[shorter] | self._longer(length, stops, shorter)

    def _longer(self, length: int, stops: list[bytes], shorter: int) -> dict[int, int]:
        """A new state for each byte with which one of the stops goes on."""
        by_byte = defaultdict(list)
        for stop in stops:
            if len(stop) > length:
                by_byte[stop[length]].append(stop)
        moves = {}
        for byte, going_on in by_byte.items():
            moves[byte], its_shorter = len(self._ends_stop), self._move(shorter, byte)
            self._unbuilt[moves[byte]] = length + 1, going_on, its_shorter
            self._ends_stop.append(self._ends_stop[its_shorter] or length + 1 in map(len, going_on))
        return moves
