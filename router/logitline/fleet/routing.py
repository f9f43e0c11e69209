"""Which replica gets which sequences. Work is counted in prompt tokens to compute."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Protocol, TypeVar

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


def prefix_blocks(begin: Begin) -> list[int]:
    """A hash for each whole block of the prompt, which also covers all that comes before it."""
    ids, running = begin.ids, hash(begin.params.salt)
    return [
        running := hash((running, *ids[start : start + _BLOCK]))
        for start in range(0, len(ids) - _BLOCK + 1, _BLOCK)
    ]


class PrefixMemory:
    """The prefixes that were lately sent to one replica: a guess at what its cache holds."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def known_tokens(self, blocks: list[int]) -> int:
        for count, block in enumerate(blocks):
            if block not in self._blocks:
                return count * _BLOCK
        return len(blocks) * _BLOCK

    def remember(self, blocks: list[int]) -> None:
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


def choose(candidates: Iterable[Chosen], prompt_length: int, blocks: list[int]) -> Chosen:
    """The replica with the least work once it has this prompt too. Equals take turns."""

    def cost(candidate: Chosen) -> tuple[float, int]:
        missing = prompt_length - candidate.prefixes.known_tokens(blocks)
        return (candidate.work + _MISS_WEIGHT * missing) / candidate.lanes, candidate.last_chosen

    return min(candidates, key=cost)
