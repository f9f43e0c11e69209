"""Compare replies that ought to be equal. No I/O."""

from collections.abc import Iterable
from itertools import zip_longest
from typing import Literal

from msgspec import Struct

from logitline.tools.completions import Logprobs

_MISSING = -9999.0  # what the OpenAI API writes for a logprob that JSON cannot hold


class Position(Struct):
    token: int | str
    logprob: float | None
    top: list[float] = []  # best first


class Check(Struct, kw_only=True):
    name: str
    verdict: Literal["exact", "within tolerance", "drift", "not checked"]
    replies: int = 0
    diverged: int = 0  # replies with other tokens
    compared: int = 0  # positions up to where the tokens diverge
    different: int = 0
    largest_gap: float = 0.0  # in nats
    note: str = ""


def positions(logprobs: Logprobs | None) -> list[Position]:
    if logprobs is None:
        return []
    if logprobs.content:
        return [
            Position(
                entry.token if entry.id is None else entry.id,
                entry.logprob,
                _best_first(other.logprob for other in entry.top_logprobs or ()),
            )
            for entry in logprobs.content
        ]
    columns = zip_longest(logprobs.tokens or (), logprobs.token_logprobs or (), logprobs.top_logprobs or ())
    return [Position(token or "", value, _best_first((top or {}).values())) for token, value, top in columns]


def compare(name: str, pairs: list[tuple[list[Position], list[Position]]], tolerance: float) -> Check:
    gaps: list[float] = []
    diverged = 0
    for expected, found in pairs:
        shared = shared_length(expected, found)
        diverged += shared < max(len(expected), len(found))
        gaps += map(_gap, expected[:shared], found)
    largest = max(gaps, default=0.0)
    return Check(
        name=name,
        verdict="drift" if diverged or largest > tolerance else "within tolerance" if largest else "exact",
        replies=len(pairs),
        diverged=diverged,
        compared=len(gaps),
        different=sum(gap > 0 for gap in gaps),
        largest_gap=largest,
    )


def shared_length(first: list[Position], second: list[Position]) -> int:
    unequal = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a.token != b.token)
    return next(unequal, min(len(first), len(second)))


def _best_first(values: Iterable[float | None]) -> list[float]:
    return sorted(map(_number, values), reverse=True)


def _number(value: float | None) -> float:
    return _MISSING if value is None else value


def _gap(first: Position, second: Position) -> float:
    chosen = _number(first.logprob), _number(second.logprob)
    return max(abs(a - b) for a, b in [chosen, *zip(first.top, second.top, strict=False)])
