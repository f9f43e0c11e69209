"""The KL divergence between two distributions of which only some tokens are known. No I/O."""

import math
from collections.abc import Mapping

# A tail is 1 minus a sum of float32 values, so below this it is only their rounding.
_LEAST_TAIL = 1e-6


def divergence(base: Mapping[int, float], other: Mapping[int, float]) -> tuple[float, float]:
    """KL(base || other) in nats from logprobs by id, and the base's probability in the tail.

    The tokens that both have count one by one, and all the rest, the tail, as one more. Merging outcomes
    never raises a divergence, so this is a lower bound.
    """
    pairs = [(logprob, other[token]) for token, logprob in base.items() if token in other]
    tails = [1 - math.fsum(map(math.exp, side)) for side in zip(*pairs, strict=True)]
    base_tail, other_tail = (math.log(max(tail, _LEAST_TAIL)) for tail in tails)
    pairs.append((base_tail, other_tail))
    # The differences q - p add up to 0. With them no term is negative, so rounding cannot add up.
    terms = (math.exp(p) * (p - q - 1) + math.exp(q) for p, q in pairs)
    return max(math.fsum(terms), 0.0), max(tails[0], 0.0)
