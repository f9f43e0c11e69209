"""Top-k, top-p, min-p and the draw, by the rules in `backends.picks`. Nothing is sorted."""

import math

import numpy as np

from logitline_worker.backends.cpu.candidates import (
    Candidates,
    logit,
    nth_equal,
    order_of,
    peak,
    read,
    value_of,
)
from logitline_worker.backends.cpu.maths import LN2, exp, log
from logitline_worker.backends.cpu.simd import (
    LANES,
    Pointer,
    Record,
    Vec,
    bits_of,
    float32,
    float64,
    fma,
    inline,
    int64,
    lane,
    lane_bits,
    lane_count,
    lane_numbers,
    lowest_bit,
    routine,
    splat,
    splat_int,
    to_floats,
    truncate,
)
from logitline_worker.backends.picks import MIX_FIRST, MIX_SECOND, WEIGHT_BITS

BUCKETS = 1024
_LOWEST = float(np.finfo(np.float32).min)
_WEIGHT_ONE = 2.0**WEIGHT_BITS
_HALF_BITS = WEIGHT_BITS // 2
_SUM_BLOCK = 64 * LANES  # so many half weights fit 31 bits
# No noise is lower, and the best token has z = 0, so the winner scores more.
_LEAST_NOISE = -3.2


@routine
def _total_weight(row: Candidates, top: float, scale: float) -> int:
    """Each weight is taken in two exact halves, because AVX2 cannot convert to 64-bit integers."""
    total = 0
    for block in range(0, row.size, _SUM_BLOCK):
        highs = lows = splat_int(0)
        for start in range(block, min(block + _SUM_BLOCK, row.size), LANES):
            shifted = exp((read(row, start) - top) * scale) * 2.0**_HALF_BITS
            high = truncate(shifted)
            highs = highs + high
            lows = lows + truncate((shifted - to_floats(high)) * 2.0**_HALF_BITS)
        total += (lane_count(highs) << _HALF_BITS) + lane_count(lows)
    return total


@routine
def _cut(
    row: Candidates, top: float, floor: float, scale: float, target: int, buckets: Pointer
) -> Candidates:
    """Keep the best tokens until their weights reach `target`; a scale of 0 counts tokens instead.

    None below `floor` is needed. Each pass narrows the range that holds the last one to a bucket.
    """
    low, high = order_of(max(floor, _LOWEST)), order_of(top)
    while True:
        shift = 0
        while (high - low) >> shift >= BUCKETS:
            shift += 1
        for bucket in range(BUCKETS):
            buckets[bucket] = 0
        least, most = value_of(low), value_of(high)
        weight = 1
        for start in range(0, row.size, LANES):
            x = read(row, start)
            hits = lane_bits((x >= least) & (x <= most))
            if not hits:
                continue
            weights = exp((x - top) * scale) * _WEIGHT_ONE if scale else splat(1.0)
            while hits:
                index = lowest_bit(hits)
                buckets[(high - order_of(lane(x, index))) >> shift] += int(lane(weights, index))
                hits &= hits - 1
        bucket = 0
        while buckets[bucket] < target:
            target -= buckets[bucket]
            bucket += 1
            if bucket == BUCKETS:
                return row
        high -= bucket << shift
        low = max(low, high - (1 << shift) + 1)
        if low == high:
            break
    value = value_of(high)
    if scale:
        weight = int(lane(exp((splat(value) - top) * scale) * _WEIGHT_ONE, 0))
    return Candidates(
        row.logits, row.size, row.mask, value, nth_equal(row, value, (target + weight - 1) // weight)
    )


@routine
def _keep_top_k(row: Candidates, pick: Record, top: float, buckets: Pointer) -> Candidates:
    if not 0 < pick.top_k < row.size:
        return row
    # k stretches each hold a logit as high as the lowest of their peaks.
    stretch = row.size // LANES // pick.top_k * LANES
    floor = float64(top) if stretch else -np.inf
    for index in range(pick.top_k if stretch else 0):
        floor = min(floor, peak(row, index * stretch, (index + 1) * stretch))
    return _cut(row, top, floor, float32(0), int64(pick.top_k), buckets)


@inline
def _top_p_target(pick: Record, total: int) -> int:
    target: int = min(max(math.ceil(pick.top_p * total), 1), total)
    return target


@routine
def _keep_min_p(row: Candidates, pick: Record, top: float) -> Candidates:
    if pick.min_p > 0:
        least = float32(top + log(pick.min_p) / pick.inverse_temperature)
        if least > row.cut:
            return Candidates(row.logits, row.size, row.mask, least, row.size)
    return row


@routine
def keep_likeliest(row: Candidates, pick: Record, top: float, buckets: Pointer) -> Candidates:
    row, scale = _keep_top_k(row, pick, top, buckets), pick.inverse_temperature
    if pick.top_p < 1:
        total = _total_weight(row, top, scale)
        target = _top_p_target(pick, total)
        # Tokens lighter than this cannot together outweigh what top-p leaves out.
        light = max((total - target) / row.size, 0.5) / _WEIGHT_ONE
        row = _cut(row, top, top + (log(light) - 0.1) / scale, scale, target, buckets)
    return _keep_min_p(row, pick, top)


@inline
def _mix(h: Vec) -> Vec:
    h = (h ^ h >> 16) * MIX_FIRST
    h = (h ^ h >> 13) * MIX_SECOND
    return h ^ h >> 16


@routine
def draw(row: Candidates, pick: Record, top: float) -> int:
    scale, key_low, key_high = pick.inverse_temperature, pick.key_low, pick.key_high
    best, token = _LEAST_NOISE, 0
    for start in range(0, row.size, LANES):
        z = (read(row, start) - top) * scale
        hashes = _mix(_mix(lane_numbers(start) + key_low) ^ key_high)
        # The noise is below -log(hash / 2^32), and a float's bits, read as a number, bound its logarithm.
        # So all but a dozen tokens are ruled out without one.
        ceiling = fma(to_floats(bits_of(to_floats(hashes >> 1))), -LN2 / 2**23, (127 + 31) * LN2 + 0.01)
        hits = lane_bits(z + ceiling > best)
        while hits:
            index = lowest_bit(hits)
            uniform = 1 - ((lane(hashes, index) & 0xFFFFFFFF) + 0.5) / 2.0**32
            score = lane(z, index) - log(-log(uniform))
            if score > best:
                best, token = score, start + index
            hits &= hits - 1
    return token


@routine
def draw_likeliest(row: Candidates, pick: Record, top: float, buckets: Pointer) -> int:
    """The token that `draw` gives on `keep_likeliest`, without the search for where top-p ends.

    A token's noise is its own. So a winner that top-p keeps has won among those kept too, and any other
    leaves only the likelier tokens in the race.
    """
    row, scale = _keep_top_k(row, pick, top, buckets), pick.inverse_temperature
    token = draw(_keep_min_p(row, pick, top), pick, top)
    if pick.top_p == 1:
        return token
    target = _top_p_target(pick, _total_weight(row, top, scale))
    while True:
        likelier = Candidates(row.logits, row.size, row.mask, logit(row, token), token - 1)
        if _total_weight(likelier, top, scale) < target:
            return token
        token = draw(likelier, pick, top)
