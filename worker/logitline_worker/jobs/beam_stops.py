"""Finds stop strings in beams, at a cost for each candidate that does not grow with their number."""

from collections.abc import Iterable

# The rest of each stop string that a text's end has begun.
Begun = tuple[bytes, ...]


class BeamStops:
    def __init__(self, stops: Iterable[str], spelled: list[bytes], specials: dict[str, int]) -> None:
        """`spelled` gives each id's bytes. A special token named by a stop string stops even if skipped."""
        self._spelled = spelled
        self._stops = [stop.encode() for stop in stops]
        self._holds_one = {specials[stop]: True for stop in stops if stop in specials}
        self._begun_by: dict[int, list[bytes]] = {}

    def completes(self, begun: Begun, token: int) -> bool:
        text = self._spelled[token]
        if (holds_one := self._holds_one.get(token)) is None:
            holds_one = self._holds_one[token] = any(map(text.__contains__, self._stops))
        return holds_one or text.startswith(begun)

    def after(self, begun: Begun, token: int) -> Begun:
        text = self._spelled[token]
        if token not in self._begun_by:
            ends = [text[start:] for start in range(len(text))]
            self._begun_by[token] = [rest for end in ends for rest in _rests(self._stops, end)]
        return tuple({*_rests(begun, text), *self._begun_by[token]})


def _rests(texts: Iterable[bytes], start: bytes) -> list[bytes]:
    return [text[len(start) :] for text in texts if text.startswith(start) and text != start]
