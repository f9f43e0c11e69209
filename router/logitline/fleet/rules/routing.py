"""Which replica gets which sequences. Work is counted in prompt tokens to compute."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from typing import Protocol, TypeVar

from logitline.fleet.rules.prompts import common_start
from logitline_protocol.lines import Begin

_BLOCK = 32  # tokens per remembered piece of a prefix
_REMEMBERED_BLOCKS = 16_384
# A miss delays not only its own request but all that come after it, so it weighs more than waiting.
_MISS_WEIGHT = 3
# A decoded token costs a few prompt tokens, and `max_new` is only a bound, often a far one.
_DECODE_WEIGHT = 4
_EXPECTED_OUTPUT = 64


def decode_work(begin: Begin) -> int:
    return _DECODE_WEIGHT * (min(begin.max_new, _EXPECTED_OUTPUT) + 1) * (begin.params.beams or 1)


def _cache_of(begin: Begin) -> tuple[str, str]:
    return begin.params.salt, begin.params.adapter


def prefix_blocks(begin: Begin, first: Sequence[int] = ()) -> list[int]:
    """A hash for each whole block of the prompt, which also covers all that comes before it.

    `first` are those of its first blocks, if they are known.
    """
    ids, running = begin.ids[len(first) * _BLOCK :], first[-1] if first else hash(_cache_of(begin))
    starts = range(0, len(ids) - _BLOCK + 1, _BLOCK)
    return [*first, *[running := hash((running, *ids[start : start + _BLOCK])) for start in starts]]


class Trail:
    """The blocks of one request's prompts in turn. What a prompt shares with the last is hashed once."""

    def __init__(self) -> None:
        self.blocks: list[int] = []
        self.reused = 0  # how many of the blocks the prompt before had too
        self._last: Begin | None = None

    def advance(self, begin: Begin) -> None:
        last, self._last = self._last, begin
        if last is not None and _cache_of(last) == _cache_of(begin):
            self.reused = common_start(last.ids, begin.ids) // _BLOCK
        else:
            self.reused = 0
        self.blocks = prefix_blocks(begin, self.blocks[: self.reused])


class PrefixMemory:
    """The prefixes that were lately sent to one replica: a guess at what its cache holds."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def known_tokens(self, blocks: list[int]) -> int:
        return _BLOCK * bisect_left(blocks, True, key=lambda block: block not in self._blocks)

    def remember(self, blocks: list[int], fresh: int = 0) -> None:
        """The first `fresh` blocks have only just been sent somewhere, and need no renewal if it was here."""
        blocks = blocks[min(fresh, self.known_tokens(blocks) // _BLOCK) :]
        # Backwards, so that a prefix is forgotten from its end, as in the replica's cache.
        for block in reversed(blocks):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > _REMEMBERED_BLOCKS:
            self._blocks.popitem(last=False)


class Candidate(Protocol):
    work: int
    last_chosen: int
    prefixes: PrefixMemory

    @property
    def lanes(self) -> int:
        """How many sequences it computes at once."""


Chosen = TypeVar("Chosen", bound=Candidate)


def choose(candidates: Sequence[Chosen], prompt_length: int, blocks: list[int]) -> Chosen:
    """The replica with the least work once it has this prompt too. Equals take turns."""
    if len(candidates) == 1:
        return candidates[0]

    def cost(candidate: Chosen) -> tuple[float, int]:
        missing = prompt_length - candidate.prefixes.known_tokens(blocks)
        return (candidate.work + _MISS_WEIGHT * missing) / candidate.lanes, candidate.last_chosen

    return min(candidates, key=cost)
