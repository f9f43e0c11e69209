"""What the prompts of a request have in common, found without a pass over the runs that they share."""

from collections.abc import Iterable, Sequence

from logitline_protocol.lines import Begin
from logitline_protocol.shared import runs_of

_LARGEST_GROUP = 256


def common_start(one: Sequence[int], other: Sequence[int]) -> int:
    """The length of the runs that both start with."""
    length = 0
    for ours, theirs in zip(runs_of(one), runs_of(other), strict=False):
        if ours is not theirs and ours != theirs:
            break
        length += len(ours)
    return length


def group_numbers(begins: list[Begin]) -> list[int]:
    """For each sequence, the number of its group: those in a row with one prompt, which are placed together.

    A group is placed in one turn of the loop, so a prompt that is repeated very often makes several.
    """
    numbers: list[int] = []
    number, size, last = -1, 0, None
    for begin in begins:
        ids = begin.ids
        same = ids is last or (last is not None and len(ids) == len(last) == common_start(ids, last))
        if not same or (size >= _LARGEST_GROUP and not begin.params.choice):
            number, size = number + 1, 0
        numbers.append(number)
        size, last = size + 1, ids
    return numbers


def distinct_tokens(prompts: Iterable[Sequence[int]]) -> int:
    """A run that several prompts have is held once, and so counts once."""
    return sum({id(run): len(run) for ids in prompts for run in runs_of(ids)}.values())
