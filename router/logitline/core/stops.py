"""Find stop strings in a text that grows."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache

from logitline.core.request import TextRules
from logitline.core.vocabulary import Vocabulary
from logitline_protocol.shared import derived

_MARK = re.compile("[\ud800-\udfff]")
_FIRST_MARK, _LAST_MARK = 0xD800, 0xDFFF


class Stops:
    """Stop strings, as they are looked for in a reply.

    One may name a special token that the reply leaves out. That token then passes through the watched text
    as a mark: a lone surrogate, which no other text has. Each stop is also looked for without them.
    """

    def __init__(self, stops: tuple[str, ...], vocabulary: Vocabulary, skip_special: bool) -> None:
        names, everything = vocabulary.special_names, "\0".join(stops)
        named = [name for name in names if name and name in everything] if skip_special else []
        marks = dict(zip(named, map(chr, range(_FIRST_MARK, _LAST_MARK + 1)), strict=False))
        self.marks = {names[name]: mark for name, mark in marks.items()}
        self._plain = sorted(stops)
        self._meaning: dict[str, str] = {}
        if marks:
            pattern = re.compile("|".join(map(re.escape, sorted(marks, key=len, reverse=True))))
            self._meaning = {pattern.sub(lambda found: marks[found[0]], stop): stop for stop in stops}
        self._marked = sorted(self._meaning)

    def unmarked(self, text: str) -> str:
        return _MARK.sub("", text) if self.marks else text

    def earliest(self, window: str, seen: int) -> tuple[int, int, str] | None:
        """The start, end and stop of the first match that ends past `seen` characters; then the shortest."""
        plain, places = self._without_marks(window)
        matches = [
            (places[start], places[start + len(stop) - 1] + 1, stop)
            for start, stop in _matches(plain, len(self.unmarked(window[:seen])), self._plain)
        ]
        for start, stop in _matches(window, seen, self._marked):
            matches.append((start, start + len(stop), self._meaning[stop]))
        return min(matches, default=None)

    def possible_start(self, window: str) -> int:
        """The first position from which later text could complete a stop."""
        plain, places = self._without_marks(window)
        start = places[_possible_start(plain, self._plain)]
        return min(start, _possible_start(window, self._marked)) if self._marked else start

    def _without_marks(self, window: str) -> tuple[str, Sequence[int]]:
        """The text, and where in the window its characters and its end are."""
        if len(plain := self.unmarked(window)) == len(window):
            return window, range(len(window) + 1)
        return plain, [*(at for at, found in enumerate(window) if not _MARK.match(found)), len(window)]


_recent = lru_cache(maxsize=64)(Stops)


def stops_of(rules: TextRules, vocabulary: Vocabulary) -> Stops | None:
    """They are prepared once, by whoever asks first."""
    return derived(rules.stops, _recent, vocabulary, rules.skip_special) if rules.stops else None


def _matches(text: str, seen: int, stops: list[str]) -> list[tuple[int, str]]:
    return [(start, stop) for stop in stops if (start := text.find(stop, max(seen - len(stop) + 1, 0))) >= 0]


def _possible_start(text: str, stops: list[str]) -> int:
    for start in range(len(text)):
        place = bisect_right(stops, rest := text[start:])
        if place < len(stops) and stops[place].startswith(rest):
            return start
    return len(text)
