"""The ids of a text that is longer than /tokenize takes, such as a whole corpus in one row."""

from collections.abc import Awaitable, Callable
from itertools import pairwise
from typing import Any

from logitline.tools.files.records import BadRow

Tokenize = Callable[..., Awaitable[list[int]]]  # takes the fields of /tokenize

_PIECE = 500_000  # characters
_MARGIN = 200


async def tokenize_long(tokenize: Tokenize, text: str, options: dict[str, Any]) -> list[int]:
    """Each piece is read with a margin on both sides, so its ids are those that it has in the whole text."""
    if len(text) <= _PIECE:
        return await tokenize(prompt=text, **options)

    async def bare(start: int, end: int) -> list[int]:
        return await tokenize(prompt=text[max(start, 0) : end], add_special_tokens=False)

    async def joint_near(place: int) -> tuple[int, int]:
        """A place where the ids before it do not depend on what follows, and how many the margin has."""
        places = sorted(
            range(place - _MARGIN, place), key=lambda at: (text[at] != " ", text[at - 1].isspace())
        )
        for at in places:
            before = await bare(at - _MARGIN, at)
            if (await bare(at - _MARGIN, at + _MARGIN))[: len(before)] == before:
                return at, len(before)
        raise BadRow(f"no token ends near character {place}, so the text cannot be tokenized in pieces")

    joints = [
        (0, 0),
        *[await joint_near(place) for place in range(_PIECE, len(text), _PIECE)],
        (len(text), 0),
    ]
    ids = []
    for (start, margin), (end, _) in pairwise(joints):
        ids += (await bare(start - _MARGIN, end))[margin:]
    sample, marked = await bare(0, _MARGIN), await tokenize(prompt=text[:_MARGIN], **options)
    opening = next(at for at in range(len(marked) + 1) if marked[at : at + len(sample)] == sample)
    return marked[:opening] + ids + marked[opening + len(sample) :]
