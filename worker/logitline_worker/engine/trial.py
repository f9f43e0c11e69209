"""Find out whether a device keeps the promise, on the model that it is about to serve.

A GPU's bits depend on its compiler and driver too, and a race shows only when it is full. Passing proves
nothing, but failing does.
"""

import random
from collections.abc import Iterator, Sequence
from itertools import cycle

from logitline_protocol.lines import Params
from logitline_worker.backends.interface import FRESH, Carry, Span
from logitline_worker.engine.runner import Runner
from logitline_worker.graph.state import PAGE_SIZE, pages_for
from logitline_worker.sampling.pick import Draw, Pick, Picked, Report

_CHUNKS = (7, 20, 100, 300, 1000)  # steps of different sizes take different kernels
_COMPANY = (0, 1, 5, 40, 16, 200)  # rows of another sequence
_PICK = Pick(Draw(Params(top_p=0.9), key=1), Report("raw", 16, ()))
_MOST_STEPS = 32  # of a whole prompt, where steps are small


def is_invariant(runner: Runner, tokens: int) -> bool:
    """Whether a sequence of up to so many tokens ends in equal bits as one prompt, and in pieces in company.

    It overwrites the first of the cache.
    """
    capacity, rng = runner.capacity, random.Random(0)
    pages = min(capacity.pages, capacity.window_pages or capacity.pages)
    length = min(tokens, runner.context, max(pages // 2, 1) * PAGE_SIZE, _MOST_STEPS * runner.rows)
    ids, other = (rng.choices(range(runner.decoder.vocab_size), k=length) for _ in range(2))
    first = range(pages_for(length))
    second = range(2 * len(first) - 1, len(first) - 1, -1) if pages > 1 else first
    prompt = length - min(len(_COMPANY) * 2, length // 2 + 1)

    for start in range(0, length, runner.rows):
        runner.extend_by([_span(ids, start, start + runner.rows, first, state=0)])
    expected = _answers(runner, [Span(prompt, ids[prompt:], first)])

    found = []
    for (start, end), rows in zip(_pieces(prompt, length, runner.rows), cycle(_COMPANY)):
        rows = min(rows, runner.rows - (end - start)) if second is not first else 0
        company = [_span(other, 0, rows, first, state=0)] if rows else []
        spans = [*company, _span(ids, start, end, second, state=1)]
        runner.extend_by(spans)
        if start >= prompt:
            found.append(_answers(runner, spans)[-1])
    return found == expected


def _pieces(prompt: int, length: int, most: int) -> Iterator[tuple[int, int]]:
    """Chunks up to `prompt`, and then one position at a time."""
    start, sizes = 0, cycle(_CHUNKS)
    while start < length:
        end = min(start + min(next(sizes), most), prompt) if start < prompt else start + 1
        yield start, end
        start = end


def _span(ids: list[int], start: int, end: int, pages: Sequence[int], state: int) -> Span:
    tokens = ids[start:end]
    return Span(start, tokens, pages, pages, Carry(state if start else FRESH, state, len(tokens)))


def _answers(runner: Runner, spans: list[Span]) -> list[Picked | str]:
    outcomes = runner.answer(spans, [_PICK] * sum(len(span.tokens) for span in spans))
    return [outcome if isinstance(outcome, Picked) else outcome.text for outcome in outcomes]
