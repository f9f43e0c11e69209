"""A row of logits seen through a mask and a cut-off, so that no processed copy of it is needed."""

from typing import NamedTuple

import numpy as np

from logitline_worker.backends.cpu.simd import (
    LANES,
    Pointer,
    Vec,
    float32,
    inline,
    int64,
    is_nan,
    lane,
    lane_bits,
    lane_max,
    lane_numbers,
    load,
    lowest_bit,
    routine,
    splat,
    splat_int,
    uint16s,
    where,
)


class Candidates(NamedTuple):
    logits: Pointer
    size: int
    mask: int  # the address of one bit an id, or 0
    cut: float  # kept are logits above this, and those equal to it up to id `cut_id`
    cut_id: int


@inline
def all_of(logits: Pointer, size: int, mask: int) -> Candidates:
    return Candidates(logits, size, mask, float32(-np.inf), size)


@inline
def read(row: Candidates, start: int) -> Vec:
    """16 logits, with -inf for those left out."""
    x = load(row.logits + start)
    if start + LANES > row.size:
        x = where(lane_numbers(start) < row.size, x, -np.inf)
    if row.mask:
        own_bits = splat_int(1) << lane_numbers(0)
        x = where(own_bits & uint16s(row.mask)[start // LANES] > 0, x, -np.inf)
    if row.cut > -np.inf:
        x = where((x > row.cut) | (x == row.cut) & (lane_numbers(start) <= row.cut_id), x, -np.inf)
    return x


@routine
def logit(row: Candidates, token: int) -> float:
    value: float = lane(read(row, token - token % LANES), token % LANES)
    return value


@routine
def peak(row: Candidates, start: int, end: int) -> float:
    """The largest logit from `start` to `end`, or +inf if one is NaN."""
    highest = splat(-np.inf)
    broken = is_nan(highest)
    for index in range(start, end, LANES):
        x = read(row, index)
        highest = where(x > highest, x, highest)
        broken = broken | is_nan(x)
    top: float = lane_max(where(broken, np.inf, highest))
    return top


@routine
def nth_equal(row: Candidates, value: float, nth: int) -> int:
    """The id of the nth logit, from 1, that equals `value`."""
    for start in range(0, row.size, LANES):
        hits = lane_bits(read(row, start) == value)
        while hits:
            nth -= 1
            if nth == 0:
                return start + int(lowest_bit(hits))
            hits &= hits - 1
    return row.size


@inline
def order_of(value: float) -> int:
    """An integer that sorts as the float32 does. Both zeros give 0."""
    bits = int(int64(float32(value).view(np.int32)))
    return bits if bits >= 0 else -(bits & 0x7FFFFFFF)


@inline
def value_of(order: int) -> float:
    value: float = np.int32(abs(order)).view(np.float32)  # type: ignore[assignment]
    return value if order >= 0 else -value
