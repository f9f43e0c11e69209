"""Sampling and logprob selection for one row an item, reading its logits in place.

The normalizer sums exp(z) over 16 lanes within blocks of 512 ids, and the blocks in float64, so a
long tail of small terms is not lost beside a large one.
"""

import numpy as np

from logitline_worker.backends.cpu.candidates import (
    Candidates,
    all_of,
    logit,
    nth_equal,
    order_of,
    peak,
    read,
    value_of,
)
from logitline_worker.backends.cpu.kernel import Kernel, job_type
from logitline_worker.backends.cpu.maths import exp, log
from logitline_worker.backends.cpu.sample import BUCKETS, draw, draw_likeliest, keep_likeliest
from logitline_worker.backends.cpu.simd import (
    LANES,
    Pointer,
    Record,
    address_of,
    boolean,
    float32,
    float64,
    floats,
    inline,
    int32s,
    int64,
    int64s,
    lane,
    lane_bits,
    lane_count,
    lane_sum,
    lowest_bit,
    ones_where,
    record_at,
    routine,
    splat,
    splat_int,
)
from logitline_worker.backends.picks import (
    ALL_MASKED,
    DRAW,
    EDIT,
    MAX_TOP,
    NO_MASK,
    NOT_FINITE,
    OK,
    PICK,
    PROCESSED,
    RAW,
    RESULT,
    SILENT,
    TOP,
)

# `unedited` has one float an edit.
_JOB = job_type(
    "count logits logits_stride size picks edits masks named_ids results top named_logprobs unedited"
)
SCRATCH_FLOATS = 2 * max(BUCKETS, MAX_TOP)

_SUM_BLOCK = 512
_ID_BITS = 32
_LAST_ID = (1 << _ID_BITS) - 1


@inline
def _key(value: float, token: int) -> int:
    """Larger for a larger logit, then for a lower id."""
    return (order_of(value) << _ID_BITS) + _LAST_ID - token


@routine
def _replace_least(heap: Pointer, size: int, key: int) -> None:
    place = 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size and heap[child + 1] < heap[child]:
            child += 1
        if heap[child] >= key:
            break
        heap[place] = heap[child]
        place = child
    heap[place] = key


@routine
def _survey(
    row: Candidates, top: float, scale: float, chosen: float, heap: Pointer, count: int
) -> tuple[float, int]:
    """One pass for the log of the normalizer, the rank of `chosen` and the keys of the `count` best."""
    for place in range(count):
        heap[place] = _key(-np.inf, 0)
    bar = float32(-np.inf if count else np.inf)
    total, above = 0.0, splat_int(0)
    for block in range(0, row.size, _SUM_BLOCK):
        sums = splat(0.0)
        for start in range(block, min(block + _SUM_BLOCK, row.size), LANES):
            x = read(row, start)
            sums = sums + exp((x - top) * scale)
            above = above + ones_where(x > chosen)
            hits = lane_bits(x > bar)
            while hits:
                index = lowest_bit(hits)
                if lane(x, index) > bar:
                    _replace_least(heap, count, _key(lane(x, index), start + index))
                    bar = value_of(heap[0] >> _ID_BITS)
                hits &= hits - 1
        total += lane_sum(sums)
    return log(total), 1 + lane_count(above)


@inline
def _logprob(value: float, top: float, scale: float, normalizer: float) -> float:
    logprob: float = (float64(value) - top) * scale - normalizer
    return logprob


@routine
def _report(job: Record, pick: Record, row: Candidates, top: float, result: Record, heap: Pointer) -> None:
    scale = float32(1) if pick.mode == RAW else pick.inverse_temperature
    chosen, count = logit(row, int64(result.token)), int64(pick.top_count)
    normalizer, result.rank = _survey(row, top, scale, chosen, heap, count)
    result.logprob = _logprob(chosen, top, scale, normalizer)

    for size in range(count - 1, 0, -1):
        least = heap[0]
        _replace_least(heap, size, heap[size])
        heap[size] = least
    rank = 1
    for place in range(count):
        entry, value = record_at(job.top, pick.top_start + place, TOP), value_of(heap[place] >> _ID_BITS)
        if place and heap[place] >> _ID_BITS < heap[place - 1] >> _ID_BITS:
            rank = place + 1
        entry.id = _LAST_ID - (heap[place] & _LAST_ID) if value > -np.inf else -1
        entry.logprob, entry.rank = _logprob(value, top, scale, normalizer), rank

    for place in range(pick.named_start, pick.named_start + pick.named_count):
        value = logit(row, int64(int32s(job.named_ids)[place]))
        floats(job.named_logprobs)[place] = _logprob(value, top, scale, normalizer)


@routine
def _edit(job: Record, pick: Record, logits: Pointer, undo: bool) -> None:
    unedited = floats(job.unedited)
    for place in range(pick.edit_start, pick.edit_start + pick.edit_count):
        edit = record_at(job.edits, place, EDIT)
        if undo:
            logits[edit.id] = unedited[place]
            continue
        unedited[place] = logits[edit.id]
        x = logits[edit.id] + edit.bias
        logits[edit.id] = (x / edit.repetition if x > 0 else x * edit.repetition) - edit.penalty


@inline
def _status(top: float) -> int:
    return NOT_FINITE if top == np.inf else ALL_MASKED if top == -np.inf else OK


def select(job: Record, rows: Record, item: int, scratch: Pointer) -> None:
    pick = record_at(job.picks, item, PICK)
    result = record_at(job.results, item, RESULT)
    integers = int64s(address_of(scratch))
    mask = 0 if pick.mask == NO_MASK else job.masks + pick.mask * 4 * ((job.size + 31) // 32)
    row = all_of(floats(job.logits) + pick.source * job.logits_stride, job.size, mask)
    _edit(job, pick, row.logits, boolean(False))
    top = peak(row, int64(0), row.size)
    result.status, result.token = _status(top), pick.token
    if result.status != OK:
        return
    if pick.mode == PROCESSED:
        row = keep_likeliest(row, pick, top, integers)
    if pick.token == DRAW:
        if pick.greedy:
            result.token = nth_equal(row, top, int64(1))
        elif pick.mode == PROCESSED:
            result.token = draw(row, pick, top)
        else:
            result.token = draw_likeliest(row, pick, top, integers)
    if pick.mode == SILENT:
        return
    if pick.mode != PROCESSED:
        _edit(job, pick, row.logits, boolean(True))
        row = all_of(floats(job.logits) + pick.row * job.logits_stride, job.size, int64(0))
        if mask or pick.edit_count or pick.source != pick.row:
            top = peak(row, int64(0), row.size)
            result.status = _status(top)
    if result.status == OK:
        _report(job, pick, row, top, result, integers)


KERNEL = Kernel(select, _JOB)
KERNELS = [KERNEL]
