"""Tokenizes a long text a window at a time: tokenizers needs hundreds of bytes for each byte that it holds.

Tokens depend only on the text near them. So a window's last tokens are dropped, and the next window
starts before them, at a place from which it gives the same tokens for the stretch that both cover.
"""

import re
from array import array
from bisect import bisect_left

from tokenizers import Tokenizer

from logitline.core.cancellation import stop_if_cancelled
from logitline.errors import RequestError

_WINDOW = 16_384
_MOST_WINDOWS = 4  # that are taken as one, where none can start
# Characters before the end of what is known: where the next window starts, and where its tokens take over.
_RESTART, _SEAM = 1024, 768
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
        self._starts = array("I")  # of the last ids only
        self._integers: dict[int, int] = {}  # so that equal ids are one object

    def encode(self, text: str, most: int | None = None) -> list[int]:
        """Without special tokens around it. Past `most` tokens, it may raise TooManyTokens."""
        stop_if_cancelled()
        if len(text) <= self._whole_up_to:
            # Only the batch calls let go of the interpreter lock.
            whole: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
            return whole
        before, self._text, self._ids = self._text, "", self._ids.copy()  # the caller has the old list
        known = len(text[: _shared_length(text, before)].rstrip())
        near_its_end = 2 * _RESTART < known > len(before) - _WINDOW
        start, seam = (near_its_end and self._restart(before, known, len(before))) or (0, 0)
        end, joined = seam, 1
        while True:
            stop_if_cancelled()
            end = _window_end(text, end)
            ids, starts = self._window(text[start:end], start, seam)
            self._replace_from(seam, ids, starts)
            if end == len(text):
                self._text = text
                return self._ids
            if most is not None and len(self._ids) > most + 4 * _RESTART:
                raise TooManyTokens
            if restart := self._restart(text, end, end):
                (start, seam), joined = restart, 1
            elif (joined := joined + 1) > _MOST_WINDOWS:
                raise RequestError(
                    f"The text cannot be tokenized in parts, from character {seam} on: "
                    "it has long runs of characters that the tokenizer lacks.",
                    param="prompt",
                )

    def _replace_from(self, seam: int, ids: list[int], starts: "array[int]") -> None:
        kept = bisect_left(self._starts, seam)
        first = len(self._ids) - len(self._starts) + kept if seam else 0
        self._ids[first:] = map(self._integers.setdefault, ids, ids)
        self._starts = self._starts[bisect_left(self._starts, seam - 2 * _WINDOW) : kept] + starts

    def _restart(self, text: str, known: int, end: int) -> tuple[int, int] | None:
        """The start and the seam of a window that gives the present tokens, which are those of text[:end]."""
        seam = known - _SEAM
        kept = bisect_left(self._starts, seam)
        if kept == bisect_left(self._starts, known - _SEAM // 3):
            return None
        expected = self._ids[kept - len(self._starts) :], self._starts[kept:]
        boundary = self._starts[bisect_left(self._starts, known - _RESTART)]
        for start in range(boundary, boundary - _SHIFTS, -1):
            if self._window(text[start:end], start, seam) == expected:
                return start, seam
        return None

    def _window(self, part: str, start: int, seam: int) -> tuple[list[int], "array[int]"]:
        """The tokens from the seam on, and where in the whole text each starts."""
        encoding = self._backend.encode_batch([part], add_special_tokens=False)[0]
        starts = array("I", (start + offset for offset, _ in encoding.offsets))
        first = bisect_left(starts, seam)
        return encoding.ids[first:], starts[first:]


def _window_end(text: str, previous: int) -> int:
    spaces = _REST_OF_WHITESPACE.match(text, previous + _WINDOW)
    assert spaces
    return min(spaces.end() + _RESTART, len(text))


def _shared_length(one: str, other: str) -> int:
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect_left(lengths, True, key=lambda length: not one.startswith(other[:length]))
