"""A row of logits seen through a mask and a cut-off, so that no processed copy of it is needed.

A pass takes BLOCK ids at a time, so lane i sees the ids i, i + BLOCK, and so on.
"""

from typing import NamedTuple

import triton
import triton.language as tl

BLOCK = tl.constexpr(4096)
INF = tl.constexpr(float("inf"))


class Candidates(NamedTuple):
    logits: tl.tensor
    size: tl.tensor
    mask: tl.tensor  # one bit an id, read only if `masked`
    masked: tl.tensor
    cut: tl.tensor  # kept are logits above this, and those equal to it up to id `cut_id`
    cut_id: tl.tensor


@triton.jit
def cut_at(row: Candidates, cut: tl.tensor, cut_id: tl.tensor) -> Candidates:
    return Candidates(row.logits, row.size, row.mask, row.masked, cut, cut_id)


@triton.jit
def read(row: Candidates, ids: tl.tensor) -> tl.tensor:
    """-inf for ids that are left out or past the end. NaN stays."""
    x = tl.load(row.logits + ids, mask=ids < row.size, other=-INF)
    bits = tl.load(row.mask + (ids >> 5), mask=(ids < row.size) & row.masked, other=-1)
    left_out = ((bits >> (ids & 31)) & 1 == 0) | (x < row.cut) | (x == row.cut) & (ids > row.cut_id)
    return tl.where(left_out, -INF, x)


@triton.jit
def best_of(x: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The largest value, and its lowest id."""
    top = tl.max(x)
    return top, tl.min(tl.where(x == top, ids, 0x7FFFFFFF))


@triton.jit
def peak(row: Candidates) -> tuple[tl.tensor, tl.tensor]:
    """The best logit, or +inf if one is NaN, and its id."""
    highest, holders = tl.full((BLOCK,), -INF, tl.float32), tl.arange(0, BLOCK)
    for start in range(0, row.size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        x = read(row, ids)
        x = tl.where(x < INF, x, INF)
        holders = tl.where(x > highest, ids, holders)
        highest = tl.maximum(highest, x)
    top, holder = best_of(highest, holders)
    return top, holder


@triton.jit
def nth_equal(row: Candidates, value: tl.tensor, nth: tl.tensor) -> tl.tensor:
    """The id of the nth logit, from 1, that equals `value`."""
    start, found = 0, 0
    while (nth > 0) & (start < row.size):
        ids = start + tl.arange(0, BLOCK)
        hits = (read(row, ids) == value).to(tl.int32)
        count = tl.sum(hits)
        if count >= nth:
            found = tl.min(tl.where(tl.cumsum(hits) >= nth, ids, row.size))
        nth -= count
        start += BLOCK
    return found
