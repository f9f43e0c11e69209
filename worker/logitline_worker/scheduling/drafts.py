"""Guess the next tokens from what followed the same ones earlier in the request.

A guess is only ever checked against the seeded choice, so it can change the speed and nothing else.
"""

import sys

_MATCH_LENGTHS = (2, 3, 6)
_MOST_TOKENS = 7
# A drafted row is worth its cost if it is at least this likely to be accepted.
_WORTHWHILE = 0.4
_MEMORY = 0.85  # of the running hit rate, per guess


class Drafter:
    """Guesses are scored even when they are not run, so drafting starts and stops by itself."""

    def __init__(self, longest: int) -> None:
        self._longest = longest  # most ids that the sequence may reach
        self._text = ""  # a character for each id, since nothing searches as quickly as a string
        self._guess: list[int] = []
        self.hit_rate = _WORTHWHILE

    def draft(self, ids: list[int], room: int) -> list[int]:
        """Up to `room` tokens that probably follow `ids`, which only ever grow."""
        new = ids[len(self._text) :]
        for guessed, actual in zip(self._guess, new, strict=False):
            self.hit_rate = _MEMORY * self.hit_rate + (1 - _MEMORY) * (guessed == actual)
            if guessed != actual:
                break
        self._text += "".join([chr(token % sys.maxunicode) for token in new])
        self._guess = self._look_up(ids)
        worthwhile = sum(self.hit_rate**length > _WORTHWHILE for length in range(1, _MOST_TOKENS + 1))
        return self._guess[: max(min(worthwhile, room, self._longest - len(ids) - 1), 0)]

    def _look_up(self, ids: list[int]) -> list[int]:
        """What followed the last of the longest matches. A longer one ends no later than a shorter one."""
        text, start = self._text, len(ids)
        for length in _MATCH_LENGTHS:
            found = text.rfind(text[-length:], 0, min(start, len(ids) - 1))
            if found < 0:
                break
            start = found + length
        # A match near the end is a loop, which goes on in the same way.
        return (ids[start : start + _MOST_TOKENS] * _MOST_TOKENS)[:_MOST_TOKENS]
