"""Gated DeltaNet's recurrence, position by position, the same kernel for prompts and generation.

    change = (value - decay * key @ state) * strength
    state = decay * state + outer(key, change)
    out = query @ state

Each product with the state is the sum of two chains of FMAs, over its even and over its odd rows.

An item is one value head of one span. The state's columns do not depend on each other, so it is kept as
[strip of 16 columns, row, 16], and a strip stays in the L1 cache for a run of positions.
"""

import math

from logitline_worker.backends.cpu.activations import sigmoid, softplus
from logitline_worker.backends.cpu.kernel import Kernel, job_type
from logitline_worker.backends.cpu.maths import exp
from logitline_worker.backends.cpu.program import Program
from logitline_worker.backends.cpu.simd import (
    LANES,
    Pointer,
    Record,
    Vec,
    address_of,
    float64,
    floats,
    fma,
    inline,
    int32s,
    int64,
    lane_sum,
    load,
    prefetch_near,
    routine,
    splat,
    store,
    where,
)
from logitline_worker.backends.interface import FRESH
from logitline_worker.graph.ops import DeltaRule
from logitline_worker.graph.values import Value

_RUN = LANES  # positions, so that their decays are one vector
# A run is 16 decays, 16 strengths, and [16 dimensions, position and one more, key and query, 16]. So a key's
# query and the next key are at constant distances, and the inner loop needs no index registers.
_PAIR = 2 * LANES
_BAND = (_RUN + 1) * _PAIR
_EPSILON = 1e-6
# Sums start here instead of at 0. It is too small to matter, costs no instruction, and keeps a state that
# only decays clear of subnormals, which are slow. Processors differ in how they would flush them.
_FLOOR = 2.0**-80


@inline
def _scale_to(length: float, x: Pointer, size: int, out: Pointer) -> None:
    squares = splat(_EPSILON / LANES)
    for index in range(0, size, LANES):
        squares = fma(load(x + index), load(x + index), squares)
    scale = splat(length / math.sqrt(float64(lane_sum(squares))))
    for index in range(0, size, LANES):
        store(out + index // LANES * _BAND, fma(load(x + index), scale, _FLOOR))


@routine
def _prepare(job: Record, head: int, row: int, count: int, run: Pointer) -> None:
    size, column = job.key_size, head // job.group * job.key_size
    store(run, splat(0.0))
    store(run + _RUN, splat(0.0))
    for step in range(count):
        run[step] = floats(job.forget)[(row + step) * job.forget_stride + head]
        run[_RUN + step] = floats(job.write)[(row + step) * job.write_stride + head]
        key = run + 2 * _RUN + step * _PAIR
        _scale_to(1.0, floats(job.keys) + (row + step) * job.keys_stride + column, size, key)
        query = floats(job.queries) + (row + step) * job.queries_stride + column
        _scale_to(1 / math.sqrt(size), query, size, key + LANES)
    for band in range(size // LANES):
        store(run + 2 * _RUN + band * _BAND + count * _PAIR, splat(0.0))
    log_rate = splat(floats(job.log_rate)[head])
    rate = exp(where(log_rate > 88.0, 88.0, log_rate))
    store(run, exp(softplus(load(run) + floats(job.forget_bias)[head]) * rate * -1.0))
    store(run + _RUN, sigmoid(load(run + _RUN)))


@inline
def _recall(key: Pointer, strip: Pointer, size: int) -> Vec:
    even = odd = splat(_FLOOR)
    for _ in range(size // LANES):
        for index in range(0, LANES, 2):
            even = fma(key[index], load(strip + index * LANES), even)
            odd = fma(key[index + 1], load(strip + (index + 1) * LANES), odd)
        key, strip = key + _BAND, strip + LANES * LANES
    return even + odd


@inline
def _update_row(source: Pointer, target: Pointer, index: int, key: Pointer, decay: Vec, change: Vec) -> Vec:
    state = fma(key[index], change, fma(load(source + index * LANES), decay, _FLOOR))
    store(target + index * LANES, state)
    return state


@inline
def _update(
    source: Pointer, target: Pointer, size: int, key: Pointer, decay: Vec, change: Vec, cold: bool
) -> tuple[Vec, Vec]:
    """One position, in one pass over a strip. Returns its output, and `_recall` for the next position."""
    out_even = out_odd = even = odd = splat(_FLOOR)
    for _ in range(size // LANES):
        query, next_key = key + LANES, key + _PAIR
        for index in range(0, LANES, 2):
            if cold:
                prefetch_near(address_of(source + (size + index) * LANES))
                prefetch_near(address_of(source + (size + index + 1) * LANES))
            state = _update_row(source, target, index, key, decay, change)
            out_even, even = fma(query[index], state, out_even), fma(next_key[index], state, even)
            state = _update_row(source, target, index + 1, key, decay, change)
            out_odd, odd = fma(query[index + 1], state, out_odd), fma(next_key[index + 1], state, odd)
        key, source, target = key + _BAND, source + LANES * LANES, target + LANES * LANES
    return out_even + out_odd, even + odd


@routine
def _advance(
    job: Record, head: int, row: int, count: int, run: Pointer, source: Pointer, target: Pointer
) -> None:
    size, key_column = job.key_size, head // job.group * job.key_size
    for column in range(0, job.value_size, LANES):
        before, after = source + column * size, target + column * size
        values = floats(job.values) + row * job.values_stride + head * job.value_size + column
        out = floats(job.out) + row * job.out_stride + head * job.value_size + column
        key = run + 2 * _RUN
        recalled = _recall(key, before, size)
        for step in range(count):
            if count == _RUN:  # The next run's rows lie too far apart for the processor to guess.
                later = row + _RUN + step
                prefetch_near(job.keys + 4 * (later * job.keys_stride + key_column + column))
                prefetch_near(job.queries + 4 * (later * job.queries_stride + key_column + column))
                prefetch_near(address_of(values + _RUN * job.values_stride))
                prefetch_near(address_of(out + _RUN * job.out_stride))
            decay = splat(run[step])
            change = fma(fma(recalled, -run[step], load(values)), run[_RUN + step], _FLOOR)
            if step:
                result, recalled = _update(after, after, size, key, decay, change, False)
            else:  # which also fetches the next strip
                result, recalled = _update(before, after, size, key, decay, change, True)
            store(out, result)
            key, values, out = key + _PAIR, values + job.values_stride, out + job.out_stride


def delta_rule(job: Record, rows: Record, item: int, scratch: Pointer) -> None:
    span, head = divmod(item, job.heads)
    row, end = int64(int32s(rows.span_starts)[span]), int64(int32s(rows.span_starts)[span + 1])
    carry = int32s(rows.carries) + 3 * span
    head_floats = job.key_size * job.value_size
    states = floats(job.states) + head * head_floats
    source, target = states + carry[0] * job.states_stride, states + carry[1] * job.states_stride
    if carry[0] == FRESH:
        source = target
        for index in range(0, head_floats, LANES):
            store(target + index, splat(0.0))
    first_draft, run = min(row + carry[2], end), scratch + head_floats
    while row < end:
        count = min(_RUN, (first_draft if row < first_draft else end) - row)
        if row >= first_draft:
            target = scratch
        _prepare(job, head, row, count, run)
        _advance(job, head, row, count, run, source, target)
        row, source = row + count, target


_DELTA_RULE = Kernel(
    delta_rule,
    job_type(
        # `group` value heads share a head of queries and keys.
        "heads group key_size value_size log_rate forget_bias states states_stride out out_stride "
        "values values_stride queries queries_stride keys keys_stride forget forget_stride write write_stride"
    ),
)


def _record(program: Program, op: DeltaRule, out: Value) -> None:
    holdings, heads = program.holdings, op.forget.width
    value_size = out.width // heads
    holdings.team.reserve_scratch(op.key_size * value_size + 2 * _RUN + op.key_size // LANES * _BAND)
    program.add(
        _DELTA_RULE,
        "spans",
        heads,
        heads=heads,
        group=heads * op.key_size // op.keys.width,
        key_size=op.key_size,
        value_size=value_size,
        log_rate=holdings.constant(op.log_rate),
        forget_bias=holdings.constant(op.forget_bias),
        states=holdings.cache[op.state],
        out=program[out],
        **{name: program[getattr(op, name)] for name in ("values", "queries", "keys", "forget", "write")},
    )


KERNELS = [_DELTA_RULE]
RECORDERS = {DeltaRule: _record}
