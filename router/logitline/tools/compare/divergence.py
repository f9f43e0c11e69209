"""The KL divergence between two distributions of which only some tokens are known. No I/O."""

import math
from collections.abc import Mapping
from typing import NamedTuple

# A tail is 1 minus a sum of float32 values, so below this it is only their rounding.
_LEAST_TAIL = 1e-6


class Known(NamedTuple):
    logprobs: Mapping[int, float]  # by id
    ceiling: float  # no other token has a higher one


def divergence(base: Known, other: Known) -> tuple[float, float]:
    """A lower bound of KL(base || other) in nats, and the base's probability in the tail.

    The tokens that both know count one by one, and all the rest, the tail, as one more. That takes the two
    models to share out their tails alike. A token that only one knows proves where they do not, because the
    other keeps it under its ceiling, and the least that this can cost is added.
    """
    ours, theirs = base.logprobs, other.logprobs
    pairs = [(p, theirs[token]) for token, p in ours.items() if token in theirs]
    tails = [1 - math.fsum(map(math.exp, side)) for side in zip(*pairs, strict=True)]
    base_tail, other_tail = (math.log(max(tail, _LEAST_TAIL)) for tail in tails)
    pairs.append((base_tail, other_tail))
    shift = base_tail - other_tail  # makes the other's tail as large as the base's
    cap = other.ceiling + shift
    pairs += [(p, cap) for token, p in ours.items() if p > cap and token not in theirs]
    pairs += [
        (base.ceiling, q + shift)
        for token, q in theirs.items()
        if q + shift > base.ceiling and token not in ours
    ]
    # Over a whole distribution, q - p adds up to 0. With it no term is negative, so rounding cannot add up.
    terms = (math.exp(p) * (p - q - 1) + math.exp(q) for p, q in pairs)
    return max(math.fsum(terms), 0.0), max(tails[0], 0.0)
