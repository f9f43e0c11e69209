"""Lark's references to tokens: `<[7,9-12]>`, `<[^7]>`, `<[*]>` and `<name>`.

Each is rewritten as a plain list of ranges, because llguidance's own negation would take in the id that
stands for the end, and the ids that the tokenizer lacks. Sets of ids are the bits of an int.

llguidance allows a token that fits either as a reference or as text, and does not say which. So each added
token that is text has a *stand-in*, a further id without any, which a grammar that names the token uses.
"""

import re
from collections.abc import Iterator
from functools import cache

from logitline_worker.sampling.spelling import Spelling

_PIECE = re.compile(
    r"""(?:\#|//)[^\n]*
    | "(?P<string>(?:[^"\\]|\\.)*)"
    | /(?P<regex>(?:[^/\\]|\\.)+)/
    | (?P<reference><[^<>\s]+>)""",
    re.VERBOSE,
)
_BY_ID = re.compile(r"<\[(?P<negated>\^?)(?P<ranges>[0-9]+(?:-[0-9]+)?(?:,[0-9]+(?:-[0-9]+)?)*)\]>")


def literals_of(lark: str) -> list[str]:
    """Its strings and regexes."""
    return [piece["string"] or piece["regex"] or "" for piece in _PIECE.finditer(lark)]


class References:
    def __init__(self, spelling: Spelling, size: int) -> None:
        """The id `size` stands for the end, and the stand-ins follow it."""
        self._size, self._added = size, spelling.added
        spelled = spelling.texts["spell"][:size]
        self._known = int("".join("1" if text else "0" for text in reversed(spelled)), 2)
        texts = sorted(
            token for token in spelling.added.values() if token < size and spelling.texts["skip"][token]
        )
        self.stand_ins = {token: size + number for number, token in enumerate(texts, 1)}

    def named_in(self, lark: str) -> dict[int, int]:
        """The stand-ins of the tokens that a reference names singly. Raises ValueError."""
        references = {piece["reference"] for piece in _PIECE.finditer(lark)} - {None}
        ranges = (each for reference in sorted(references) for each in self._read(reference)[1])
        return {
            first: self.stand_ins[first]
            for first, last in ranges
            if first == last and first in self.stand_ins
        }

    def rewrite(self, lark: str, stand_ins: dict[int, int]) -> str:
        """Raises ValueError."""

        @cache
        def plain(reference: str) -> str:
            negated, ranges = self._read(reference)
            listed = 0
            for first, last in ranges:
                listed |= (2 << last) - (1 << first)
            if not (ids := self._known & (~listed if negated else listed)):
                raise ValueError(f"{reference[:80]} stands for no token of this model")
            ids |= sum(1 << stand_in for token, stand_in in stand_ins.items() if ids >> token & 1)
            return f"<[{','.join(_ranges(ids))}]>"

        return _PIECE.sub(lambda piece: plain(piece[0]) if piece["reference"] else piece[0], lark)

    def _read(self, reference: str) -> tuple[bool, list[tuple[int, int]]]:
        """Whether it is negated, and the first and last id of each range."""
        if reference == "<[*]>":
            return True, []
        if found := _BY_ID.fullmatch(reference):
            ends = (each.split("-") for each in found["ranges"].split(","))
            negated, ranges = bool(found["negated"]), [(int(each[0]), int(each[-1])) for each in ends]
        elif reference in self._added:
            negated, ranges = False, [(self._added[reference], self._added[reference])]
        else:
            raise ValueError(
                f"{reference[:80]} is neither an added token nor a list of ids such as <[7,9-12]>"
            )
        if not all(first <= last < self._size for first, last in ranges):
            raise ValueError(f"{reference[:80]} needs rising ranges of ids from 0 to {self._size - 1}")
        return negated, ranges


def _ranges(ids: int) -> Iterator[str]:
    for run in re.finditer("1+", f"{ids:b}"[::-1]):
        yield f"{run.start()}-{run.end() - 1}"
