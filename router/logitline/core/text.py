"""Turn tokens into text as they come, and find stop strings in it."""

import codecs

from logitline.core.request import TextRules
from logitline.core.vocabulary import Vocabulary


class TextStream:
    """Text is held back while it is half a character, or could be the start of a stop string."""

    __slots__ = ("_held", "_length", "_partial", "_released", "_rules", "_vocabulary")

    def __init__(self, vocabulary: Vocabulary, rules: TextRules) -> None:
        self._vocabulary = vocabulary
        self._rules = rules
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
        if self._is_skipped(token):
            return None
        text = None if self._partial else self._vocabulary.texts.get(token)
        if text is None:
            pending = self._partial + self._vocabulary.piece(token)
            text, used = codecs.utf_8_decode(pending, "replace", False)
            self._partial = pending[used:]
        self._length += len(text)
        if not self._rules.stops:
            self._released.append(text)
            return None
        return self._watch(text, may_stop)

    def end(self) -> None:
        self._released.append(self._held + self._partial.decode(errors="replace"))
        self._held, self._partial = "", b""

    def take(self) -> str:
        text = "".join(self._released)
        self._released.clear()
        return text

    def _is_skipped(self, token: int) -> bool:
        return self._rules.skip_special and token in self._vocabulary.special

    def _watch(self, text: str, may_stop: bool) -> str | None:
        window = self._held + text
        if may_stop and (match := _earliest_stop(window, len(self._held), self._rules.stops)):
            start, stop = match
            self._released.append(window[: start + len(stop) * self._rules.keep_stop])
            self._held, self._partial = "", b""
            return stop
        safe = min(_possible_start(window, stop) for stop in self._rules.stops)
        self._released.append(window[:safe])
        self._held = window[safe:]
        return None


def spell(vocabulary: Vocabulary, ids: list[int]) -> tuple[str, list[int]]:
    """The text of a prompt, special tokens included, and where each token starts in it."""
    stream = TextStream(vocabulary, TextRules(skip_special=False))
    offsets = []
    for token in ids:
        offsets.append(stream.offset(token))
        stream.add(token)
    stream.end()
    return stream.take(), offsets


def _earliest_stop(window: str, seen: int, stops: tuple[str, ...]) -> tuple[int, str] | None:
    """Among the stops that end past the first `seen` characters; at the same start, the shortest."""
    matches = [
        (start, stop) for stop in stops if (start := window.find(stop, max(seen - len(stop) + 1, 0))) >= 0
    ]
    return min(matches) if matches else None


def _possible_start(window: str, stop: str) -> int:
    """The first position from which later text could complete the stop."""
    start = window.find(stop[0], max(len(window) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(window[start:]):
        start = window.find(stop[0], start + 1)
    return start if start >= 0 else len(window)
