"""Tokenizes a long text a window at a time: tokenizers needs hundreds of bytes for each byte that it holds.

Tokens depend only on the text near them. So a window's last tokens are dropped, and the next window
starts before them, at a place from which it gives the same tokens for the stretch that both cover.
"""

import re
from array import array
from bisect import bisect_left

from tokenizers import Tokenizer

_WINDOW = 16_384
# Characters before the end of what is known: where a window starts, and the stretch on which it must agree.
_RESTART, _AGREED_FROM, _AGREED_TO = 1024, 768, 256
_SHIFTS = 32  # a run of digits or of one letter is cut into tokens by counting from its start
# How a run of whitespace begins to be split can depend on how it ends.
_REST_OF_WHITESPACE = re.compile(r"\s{0,65536}")


class TooManyTokens(Exception):
    pass


class Windows:
    """For one thread. With `remember`, what a text shares with the one before is not tokenized again."""

    def __init__(self, backend: Tokenizer, *, remember: bool = False) -> None:
        self._backend = backend
        self._whole_up_to = 2 * _RESTART if remember else _WINDOW
        self._text = ""
        self._ids: list[int] = []
        self._starts = array("I")
        self._integers: dict[int, int] = {}  # so that equal ids are one object

    def encode(self, text: str, most: int | None = None) -> list[int]:
        """Without special tokens around it. Past `most` tokens, it may raise TooManyTokens."""
        if len(text) <= self._whole_up_to:
            return self._whole(text)
        known = len(text[: _shared_length(text, self._text)].rstrip())
        if self._text:
            self._ids = self._ids.copy()  # the caller has the old list
        self._text = ""
        while True:
            start = self._restart(text, known) if known > _RESTART + _SHIFTS else 0
            if start is None:
                return self._whole(text)
            spaces = _REST_OF_WHITESPACE.match(text, known + _WINDOW)
            assert spaces
            end = min(max(spaces.end(), known + _WINDOW) + _RESTART, len(text))
            ids, starts = self._window(text, start, end)
            seam = known - _AGREED_FROM if start else 0
            kept, first = bisect_left(self._starts, seam), bisect_left(starts, seam)
            self._ids[kept:] = map(self._integers.setdefault, ids[first:], ids[first:])
            self._starts[kept:] = starts[first:]
            if end == len(text):
                self._text = text
                return self._ids
            if most is not None and len(self._ids) > most + 4 * _RESTART:
                raise TooManyTokens
            known = end

    def _restart(self, text: str, known: int) -> int | None:
        expected = _agreed_part(self._ids, self._starts, known)
        if not expected[0]:
            return None
        boundary = self._starts[bisect_left(self._starts, known - _RESTART)]
        for start in range(boundary, boundary - _SHIFTS, -1):
            if _agreed_part(*self._window(text, start, known), known) == expected:
                return start
        return None

    def _window(self, text: str, start: int, end: int) -> tuple[list[int], "array[int]"]:
        encoding = self._backend.encode_batch([text[start:end]], add_special_tokens=False)[0]
        return encoding.ids, array("I", (start + offset for offset, _ in encoding.offsets))

    def _whole(self, text: str) -> list[int]:
        # Only the batch calls let go of the interpreter lock.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids


def _agreed_part(ids: list[int], starts: "array[int]", known: int) -> tuple[list[int], "array[int]"]:
    part = slice(bisect_left(starts, known - _AGREED_FROM), bisect_left(starts, known - _AGREED_TO))
    return ids[part], starts[part]


def _shared_length(one: str, other: str) -> int:
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect_left(lengths, True, key=lambda length: not one.startswith(other[:length]))
