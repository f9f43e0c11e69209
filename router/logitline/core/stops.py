"""Find stop strings in a text that grows."""

import re
from bisect import bisect_right
from functools import lru_cache

from logitline.core.vocabulary import Vocabulary

_MARK = re.compile("[\ud800-\udfff]")
_FIRST_MARK, _LAST_MARK = 0xD800, 0xDFFF


class Stops:
    """Stop strings, as they are looked for in a reply.

    One may name a special token that the reply leaves out. That token then passes through the watched text
    as a mark: a lone surrogate, which no other text has.
    """

    def __init__(self, vocabulary: Vocabulary, stops: tuple[str, ...], skip_special: bool) -> None:
        everything = "\0".join(stops)
        names = {vocabulary.piece(token).decode(): token for token in sorted(vocabulary.special)}
        named = [name for name in names if name and name in everything] if skip_special else []
        marks = dict(zip(named, map(chr, range(_FIRST_MARK, _LAST_MARK + 1)), strict=False))
        self.marks = {names[name]: mark for name, mark in marks.items()}
        self.meaning = {stop: stop for stop in stops}
        if marks:
            pattern = re.compile("|".join(map(re.escape, sorted(marks, key=len, reverse=True))))
            self.meaning |= {pattern.sub(lambda found: marks[found[0]], stop): stop for stop in stops}
        self._sorted = sorted(self.meaning)

    def unmarked(self, text: str) -> str:
        return _MARK.sub("", text) if self.marks else text

    def earliest(self, window: str, seen: int) -> tuple[int, str] | None:
        """Among the stops that end past the first `seen` characters; at the same start, the shortest."""
        starts = ((window.find(stop, max(seen - len(stop) + 1, 0)), stop) for stop in self._sorted)
        return min((match for match in starts if match[0] >= 0), default=None)

    def possible_start(self, window: str) -> int:
        """The first position from which later text could complete a stop."""
        for start in range(len(window)):
            place = bisect_right(self._sorted, rest := window[start:])
            if place < len(self._sorted) and self._sorted[place].startswith(rest):
                return start
        return len(window)


# The choices of a request ask one after another.
stops_of = lru_cache(8)(Stops)
