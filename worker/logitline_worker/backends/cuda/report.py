"""The normalizer, rank, top k and named ids of one row, from one pass over its logits.

Each lane sums its exp(z) in order of id, and the lanes are added in float64 by one fixed tree.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from logitline_worker.backends.cuda.candidates import BLOCK, INF, Candidates, best_of, read

_NAMED = tl.constexpr(512)  # at a time


class Softmax(NamedTuple):
    top: tl.tensor
    scale: tl.tensor
    normalizer: tl.tensor


@triton.jit
def logprob_bits(x: tl.tensor, softmax: Softmax) -> tl.tensor:
    """As int32, like all results."""
    z = (x.to(tl.float64) - softmax.top.to(tl.float64)) * softmax.scale.to(tl.float64)
    return (z - softmax.normalizer).to(tl.float32).to(tl.int32, bitcast=True)


@triton.jit
def survey(
    row: Candidates, top: tl.tensor, scale: tl.tensor, chosen: tl.tensor
) -> tuple[Softmax, tl.tensor, tl.tensor, tl.tensor]:
    """Also returns the rank of the logit `chosen`, and each lane's best logit and its id."""
    sums, above = tl.full((BLOCK,), 0, tl.float32), tl.full((BLOCK,), 0, tl.int32)
    highest, holders = tl.full((BLOCK,), -INF, tl.float32), tl.arange(0, BLOCK)
    for start in range(0, row.size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        x = read(row, ids)
        sums += tl.exp((x - top) * scale)
        above += (x > chosen).to(tl.int32)
        holders = tl.where(x > highest, ids, holders)
        highest = tl.maximum(highest, x)
    return Softmax(top, scale, tl.log(tl.sum(sums.to(tl.float64)))), tl.sum(above) + 1, highest, holders


@triton.jit
def write_top(
    row: Candidates,
    softmax: Softmax,
    highest: tl.tensor,
    holders: tl.tensor,
    entries: tl.tensor,
    count: tl.tensor,
    LANE_IDS: tl.constexpr,
) -> None:
    """The best of the lanes' best comes next, and only its own lane is read again for a successor."""
    previous, rank = tl.full((), INF, tl.float32), 0
    for place in range(count):
        value, token = best_of(highest, holders)
        rank = tl.where(value < previous, place + 1, rank)
        previous = value
        tl.store(entries + place * 3, tl.where(value > -INF, token, -1))
        tl.store(entries + place * 3 + 1, logprob_bits(value, softmax))
        tl.store(entries + place * 3 + 2, rank)

        ids = token % BLOCK + tl.arange(0, LANE_IDS) * BLOCK
        x = read(row, ids)
        next_value, next_token = best_of(tl.where((x < value) | (x == value) & (ids > token), x, -INF), ids)
        highest = tl.where(holders == token, next_value, highest)
        holders = tl.where(holders == token, next_token, holders)


@triton.jit
def write_named(row: Candidates, softmax: Softmax, ids: tl.tensor, out: tl.tensor, count: tl.tensor) -> None:
    for start in range(0, count, _NAMED):
        places = start + tl.arange(0, _NAMED)
        x = read(row, tl.load(ids + places, mask=places < count, other=0))
        tl.store(out + places, logprob_bits(x, softmax), mask=places < count)
