"""From the tokens that a row wants scored to the requests that score them. No I/O."""

from collections.abc import Iterator
from typing import NamedTuple

from logitline.errors import StartupError
from logitline.tools.score.options import Options


class Passage(NamedTuple):
    """`ids[start:]` are to be scored."""

    ids: list[int]
    start: int
    side: str = ""  # of a preference
    message: int | None = None  # with --turns all


class Window(NamedTuple):
    """The model sees a passage's ids from `begin` to `end`, and those from `start` on are scored."""

    begin: int
    start: int
    end: int


def windows(passage: Passage, size: int | None, stride: int | None, most: int) -> Iterator[Window]:
    """One begins every `stride` tokens, and scores what no earlier one did, but never its own first token.

    No request scores more than `most` tokens.
    """
    length, scored = len(passage.ids), passage.start
    for begin in range(0, length, stride or length):
        end = min(begin + (size or length), length)
        for start in range(max(scored, begin + 1), end, most):
            yield Window(begin, start, min(start + most, end))
        scored = max(scored, end)
        if end == length:
            return


def window_size(options: Options, context: int) -> int | None:
    """None where rows are scored whole. `context` is 0 for a server that does not say it."""
    if options.stride is None:
        return None
    if not (size := options.window or context):
        raise StartupError("this server does not say how long its context is: give --window")
    if size > context > 0:
        raise StartupError(f"--window {size} is longer than the model's context of {context} tokens")
    if options.stride > size:
        raise StartupError(f"--stride {options.stride} would skip tokens, since a window has only {size}")
    return size
