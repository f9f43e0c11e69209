"""A next-token distribution made from a hash: Zipf's law over a shuffled vocabulary."""

import math
from array import array
from collections.abc import Collection, Iterator, Sequence
from itertools import islice

from logitline_protocol.lines import Scores

_MASK = 2**64 - 1
_TERMS = 12


def mix(state: int, value: int) -> int:
    """A running 64-bit hash."""
    state = (state + value + 1) * 0x9E3779B97F4A7C15 & _MASK
    state = (state ^ state >> 32) * 0xD6E8FEB86659FD93 & _MASK
    return state ^ state >> 32


def float32(value: float) -> float:
    return array("f", [value])[0]


def _zipf_sum(slope: float, count: int) -> float:
    """The sum of rank ** -slope: its first terms, and the Euler-Maclaurin formula for the rest."""
    total = sum(math.pow(rank, -slope) for rank in range(1, min(count, _TERMS) + 1))
    if count <= _TERMS:
        return total
    span, power = math.log(count / _TERMS), 1 - slope
    integral = math.pow(_TERMS, power) * (math.expm1(power * span) / power if power else span)
    first, last = math.pow(_TERMS, -slope), math.pow(count, -slope)
    return total + integral + (last - first) / 2 + slope * (first / _TERMS - last / count) / 12


class Distribution:
    """The token of rank r has the logit -slope * log(r). Nothing here is as large as the vocabulary."""

    def __init__(self, state: int, vocab: int) -> None:
        self._vocab = vocab
        self._slope = 1.25 + (state & 0xFFFF) / 2**16
        self._best = (state >> 16) % vocab
        self._stride = (state >> 40) % vocab
        while math.gcd(self._stride, vocab) != 1:
            self._stride += 1

    def token(self, rank: int) -> int:
        return (self._best + (rank - 1) * self._stride) % self._vocab

    def rank(self, token: int) -> int:
        return (token - self._best) * pow(self._stride, -1, self._vocab) % self._vocab + 1

    def best_first(self, allowed: Sequence[int] = (), masked: Collection[int] = ()) -> Iterator[int]:
        tokens = (
            sorted(set(allowed), key=self.rank) if allowed else map(self.token, range(1, self._vocab + 1))
        )
        return (token for token in tokens if token not in masked)

    def scores(
        self, token: int, top: int, named: Sequence[int], temperature: float = 1.0, pool: Sequence[int] = ()
    ) -> Scores:
        """Over the whole vocabulary, or only over a pool of tokens that is sorted best first."""
        slope = min(self._slope / (temperature or 1.0), 1e30)
        if pool:
            places = {member: place for place, member in enumerate(pool, 1)}
            best = self.rank(pool[0])
            total = sum(math.pow(self.rank(member) / best, -slope) for member in pool)
        else:
            best, total = 1, _zipf_sum(slope, self._vocab)
        normalizer = math.log(total)

        def logprob(member: int) -> float:
            if pool and member not in places:
                return -math.inf
            return float32(0.0 - slope * math.log(self.rank(member) / best) - normalizer)

        top_ids = list(islice(pool or self.best_first(), top))
        return Scores(
            logprob(token),
            places[token] if pool else self.rank(token),
            top_ids,
            [logprob(member) for member in top_ids],
            list(named),
            [logprob(member) for member in named],
        )
