"""Turn tokens into text as they come, and find stop strings in it."""

import codecs
from collections.abc import Sequence
from copy import copy

from logitline.core.request import TextRules
from logitline.core.stops import stops_of
from logitline.core.vocabulary import Vocabulary

_MOST_PIECES = 256


class TextStream:
    """Text is held back while it is half a character, or could be the start of a stop string."""

    __slots__ = ("_held", "_length", "_partial", "_released", "_rules", "_stops", "_vocabulary")

    def __init__(self, vocabulary: Vocabulary, rules: TextRules) -> None:
        self._vocabulary = vocabulary
        self._rules = rules
        self._stops = stops_of(rules, vocabulary)
        self._partial = b""
        self._held = ""
        self._released: list[str] = []
        self._length = 0  # characters so far, held ones included

    def offset(self, token: int) -> int:
        """Where this token would start: at the character that it continues, or after one that it breaks."""
        if not self._partial or self._is_skipped(token):
            return self._length
        try:
            codecs.utf_8_decode(self._partial + self._vocabulary.piece(token)[:1], "strict", False)
        except UnicodeDecodeError:
            return self._length + len(self._partial.decode(errors="replace"))
        return self._length

    def add(self, token: int, may_stop: bool = True) -> str | None:
        """Returns the stop string that this token completes. Nothing may be added after that."""
        if len(self._released) > _MOST_PIECES:
            self._released = ["".join(self._released)]
        if self._is_skipped(token):
            mark = self._stops and self._stops.marks.get(token)
            return self._watch(mark, may_stop) if mark else None
        text = None if self._partial else self._vocabulary.texts.get(token)
        if text is None:
            pending = self._partial + self._vocabulary.piece(token)
            text, used = codecs.utf_8_decode(pending, "replace", False)
            self._partial = pending[used:]
        self._length += len(text)
        if self._stops is None:
            self._released.append(text)
            return None
        return self._watch(text, may_stop)

    def end(self) -> None:
        self._released.append(self._held + self._partial.decode(errors="replace"))
        self._held, self._partial = "", b""

    def take(self) -> str:
        text = "".join(self._released)
        self._released.clear()
        return self._stops.unmarked(text) if self._stops else text

    def fork(self) -> "TextStream":
        """One that goes on from the same text, in its own way."""
        other = copy(self)
        other._released = self._released.copy()
        return other

    def _is_skipped(self, token: int) -> bool:
        return self._rules.skip_special and token in self._vocabulary.special

    def _watch(self, text: str, may_stop: bool) -> str | None:
        assert self._stops
        window = self._held + text
        if may_stop and (match := self._stops.earliest(window, len(self._held))):
            start, end, stop = match
            self._released.append(window[: end if self._rules.keep_stop else start])
            self._held, self._partial = "", b""
            return stop
        safe = self._stops.possible_start(window)
        self._released.append(window[:safe])
        self._held = window[safe:]
        return None


def spell(vocabulary: Vocabulary, ids: Sequence[int]) -> tuple[str, list[int]]:
    """The text of a prompt, special tokens included, and where each token starts in it."""
    stream = TextStream(vocabulary, TextRules(skip_special=False))
    offsets = []
    for token in ids:
        offsets.append(stream.offset(token))
        stream.add(token)
    stream.end()
    return stream.take(), offsets
