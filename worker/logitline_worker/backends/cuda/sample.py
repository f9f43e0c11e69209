"""Top-k, top-p, min-p and the draw, by the rules in `backends.picks`. Nothing is sorted.

The sums that decide a result are of integers, so their order cannot matter.
"""

import triton
import triton.language as tl

from logitline_worker.backends.cuda.candidates import BLOCK, INF, Candidates, best_of, cut_at, nth_equal, read
from logitline_worker.backends.picks import MIX_FIRST, MIX_SECOND, WEIGHT_BITS

_MIX_FIRST, _MIX_SECOND = tl.constexpr(MIX_FIRST), tl.constexpr(MIX_SECOND)
_WEIGHT_ONE = tl.constexpr(2.0**WEIGHT_BITS)
# No noise is lower, and the best token has z = 0, so the winner scores more.
_LEAST_NOISE = tl.constexpr(-3.2)
# These two decide only how soon a cut is found, and never where it is.
_GUESSES, _HALVINGS = tl.constexpr(3), tl.constexpr(14)


@triton.jit
def _weight(x: tl.tensor, top: tl.tensor, scale: tl.tensor, COUNTING: tl.constexpr) -> tl.tensor:
    return (x > -INF if COUNTING else tl.exp((x - top) * scale) * _WEIGHT_ONE).to(tl.int64)


@triton.jit
def _weigh(
    row: Candidates, pivot: tl.tensor, top: tl.tensor, scale: tl.tensor, COUNTING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The weight of the logits above `pivot`, their lowest, the others' highest, and each lane's best."""
    weights, best = tl.full((BLOCK,), 0, tl.int64), tl.full((BLOCK,), -INF, tl.float32)
    lowest, highest = tl.full((BLOCK,), INF, tl.float32), tl.full((BLOCK,), -INF, tl.float32)
    for start in range(0, row.size, BLOCK):
        x = read(row, start + tl.arange(0, BLOCK))
        weights += tl.where(x > pivot, _weight(x, top, scale, COUNTING), 0)
        lowest = tl.minimum(lowest, tl.where(x > pivot, x, INF))
        highest = tl.maximum(highest, tl.where(x > pivot, -INF, x))
        best = tl.maximum(best, x)
    return tl.sum(weights), tl.min(lowest), tl.max(highest), best


@triton.jit
def _guess(
    best: tl.tensor, weights: tl.tensor, low: tl.tensor, high: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """A pivot next to the cut, were the lanes' best all that there is. It reads no memory."""
    under, over = low, high
    for _ in range(_HALVINGS):
        middle = under * 0.5 + over * 0.5
        reaches = tl.sum(tl.where(best > middle, weights, 0)) >= wanted
        under, over = tl.where(reaches, middle, under), tl.where(reaches, over, middle)
    return tl.where(over < high, over, under)


@triton.jit
def _cut(
    row: Candidates, top: tl.tensor, scale: tl.tensor, wanted: tl.tensor, COUNTING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The last token of the best `wanted`: a count, or else a share of the weight.

    Its logit is between `low` and `high`, two logits of the row. Few of the likeliest tokens share a lane, so
    the first passes try guesses from each lane's best. Any further pass at least halves the range.
    """
    total, low, _, best = _weigh(row, -INF, top, scale, COUNTING)
    target = wanted.to(tl.int64) if COUNTING else tl.ceil(wanted * total.to(tl.float64)).to(tl.int64)
    target = tl.minimum(tl.maximum(target, 1), total)
    high, above_high = top, tl.full((), 0, tl.int64)
    weights = _weight(best, top, scale, COUNTING).to(tl.float32)
    passes, missed = tl.full((), 0, tl.int32), tl.full((), 0, tl.float32)
    while low < high:
        pivot = low * 0.5 + high * 0.5
        if passes < _GUESSES:
            pivot = _guess(best, weights, low, high, target.to(tl.float32) - missed)
        pivot = tl.where((low <= pivot) & (pivot < high), pivot, low)
        weight, next_up, next_down, _best = _weigh(row, pivot, top, scale, COUNTING)
        passes, missed = passes + 1, weight.to(tl.float32) - tl.sum(tl.where(best > pivot, weights, 0))
        if weight >= target:
            low = next_up
        else:
            high, above_high = next_down, weight
    each = _weight(high, top, scale, COUNTING)
    return high, nth_equal(row, high, ((target - above_high + each - 1) // each).to(tl.int32))


@triton.jit
def keep_likeliest(
    row: Candidates, top: tl.tensor, scale: tl.tensor, top_k: tl.tensor, top_p: tl.tensor, min_p: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the cut-off, as a logit and an id."""
    cut, cut_id = row.cut, row.cut_id
    if (top_k > 0) & (top_k < row.size):
        cut, cut_id = _cut(row, top, scale, top_k, True)
    if top_p < 1:
        cut, cut_id = _cut(cut_at(row, cut, cut_id), top, scale, top_p, False)
    if min_p > 0:
        least = (top.to(tl.float64) + tl.log(min_p) / scale.to(tl.float64)).to(tl.float32)
        if least > cut:
            cut, cut_id = least, row.size
    return cut, cut_id


@triton.jit
def _mix(h: tl.tensor) -> tl.tensor:
    h = (h ^ h >> 16) * _MIX_FIRST
    h = (h ^ h >> 13) * _MIX_SECOND
    return h ^ h >> 16


@triton.jit
def _hashed(ids: tl.tensor, key_low: tl.tensor, key_high: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """(h + 0.5) / 2^32"""
    return (_mix(_mix(ids.to(tl.uint32) + key_low) ^ key_high).to(DTYPE) + 0.5) * 2.0**-32


@triton.jit
def draw(
    row: Candidates, top: tl.tensor, scale: tl.tensor, key_low: tl.tensor, key_high: tl.tensor
) -> tl.tensor:
    best, token = tl.full((), _LEAST_NOISE, tl.float64), 0
    for start in range(0, row.size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        # -log(-log(1 - u)) is below -log(u). So float32 rules out all but a few tokens, which spares
        # most GPUs their slow float64.
        ceilings = (read(row, ids) - top) * scale - tl.log(_hashed(ids, key_low, key_high, tl.float32)) + 0.01
        while tl.max(ceilings).to(tl.float64) > best:
            _, rival = best_of(ceilings, ids)
            noise = -tl.log(-tl.log(1 - _hashed(rival, key_low, key_high, tl.float64)))
            score = ((read(row, rival) - top) * scale).to(tl.float64) + noise
            if (score > best) | (score == best) & (rival < token):
                best, token = score, rival
            ceilings = tl.where(ids == rival, -INF, ceilings)
    return token
