"""The short convolution and Gated DeltaNet, position by position and in float32.

A program takes its own columns of a state through all the rows of a span. So a span's end is like any other
position, and a replay from a snapshot gives the same bits. A target may be the source: a barrier keeps the
program's last read of the one before its write to the other.
"""

import triton
import triton.language as tl
from torch import Tensor

from logitline_worker.backends.cuda.activations import activate
from logitline_worker.backends.cuda.launch import Launch, strided
from logitline_worker.backends.cuda.rows import SPAN_COUNT, carry_of
from logitline_worker.backends.cuda.workspace import Workspace
from logitline_worker.backends.interface import FRESH
from logitline_worker.graph.ops import Convolve, DeltaRule
from logitline_worker.graph.values import Value

_FRESH = tl.constexpr(FRESH)
_ROWS, _COLUMNS = tl.constexpr(8), tl.constexpr(128)  # of the convolution
_VALUES = tl.constexpr(8)  # of a head, in a program of one warp, whose sums then need no barrier
_SPANS_TOGETHER = 64


@triton.jit
def _input(
    x: tl.tensor,
    x_stride: tl.tensor,
    state_end: tl.tensor,
    source: tl.tensor,
    step: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """At a span's row `step`, which is negative for the positions before the span."""
    within = tl.load(x + step.to(tl.int64) * x_stride, mask=live & (step >= 0), other=0).to(tl.float32)
    before = tl.load(state_end + step * WIDTH, mask=live & (step < 0) & (source != _FRESH), other=0)
    return tl.where(step >= 0, within, before)


@triton.jit
def _convolve(
    rows: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    taps: tl.tensor,  # [PAST + 1, WIDTH]
    states: tl.tensor,  # [state, PAST, WIDTH]
    WIDTH: tl.constexpr,
    PAST: tl.constexpr,
    PAST_ROWS: tl.constexpr,
) -> None:
    """A sum starts from the oldest input."""
    column = (tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS))[None, :]
    for span in range(tl.program_id(0), tl.load(rows + SPAN_COUNT).to(tl.int32), tl.num_programs(0)):
        first, count, source, target, kept = carry_of(rows, span)
        own, state_end = x + first * x_stride + column, states + (source + 1) * (PAST * WIDTH) + column
        for start in range(0, count, _ROWS):
            step = start + tl.arange(0, _ROWS)[:, None]
            live, total = (step < count) & (column < WIDTH), tl.full((_ROWS, _COLUMNS), 0, tl.float32)
            for tap in tl.static_range(PAST + 1):
                factor = tl.load(taps + tap * WIDTH + column, mask=column < WIDTH, other=0)
                total += _input(own, x_stride, state_end, source, step + (tap - PAST), live, WIDTH) * factor
            tl.store(out + (first + step) * out_stride + column, activate(total, "silu", 0, 0), mask=live)

        age = tl.arange(0, PAST_ROWS)[:, None]
        held = (age < PAST) & (column < WIDTH)
        latest = _input(own, x_stride, state_end, source, kept - PAST + age, held, WIDTH)
        tl.debug_barrier()
        tl.store(states + (target * PAST + age) * WIDTH + column, latest, mask=held)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """The quotient makes up for what rounding 1 + t loses of a small t."""
    t = tl.exp(-tl.abs(x))
    rounded = (1 + t) - 1
    return tl.where(x > 0, x, 0) + tl.where(rounded == 0, t, tl.log(1 + t) * (t / rounded))


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + 1e-6)


@triton.jit
def _at(column: tl.tuple, row: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """A column is its places in the first row, the distance between rows, and which places exist."""
    return tl.load(column[0] + row * column[1], mask=column[2] & exists, other=0).to(tl.float32)


@triton.jit
def _row_of(columns: tl.tuple, row: tl.tensor, exists: tl.tensor) -> tuple[tl.tensor, ...]:
    key, query = _at(columns[0], row, exists), _at(columns[1], row, exists)
    return (
        key,
        query,
        _at(columns[2], row, exists),
        _at(columns[3], row, exists),
        _at(columns[4], row, exists),
    )


@triton.jit
def _delta_rule(
    rows: tl.tensor,
    values: tl.tensor,
    values_stride: tl.tensor,
    queries: tl.tensor,
    queries_stride: tl.tensor,
    keys: tl.tensor,
    keys_stride: tl.tensor,
    forget: tl.tensor,
    forget_stride: tl.tensor,
    write: tl.tensor,
    write_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    states: tl.tensor,  # [state, head, VALUE_SIZE, KEY_SIZE]
    states_stride: tl.tensor,
    log_rate: tl.tensor,
    forget_bias: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Each sum is one tree over a key's dimensions."""
    head, dimension = tl.program_id(2), tl.arange(0, KEYS)[None, :]
    line = (tl.program_id(1) * _VALUES + tl.arange(0, _VALUES))[:, None]
    in_key, in_value = dimension < KEY_SIZE, line < VALUE_SIZE
    key_column, value_column = head // GROUP * KEY_SIZE + dimension, head * VALUE_SIZE + line
    cells = states + value_column * KEY_SIZE + dimension
    columns = (
        (keys + key_column, keys_stride, in_key),
        (queries + key_column, queries_stride, in_key),
        (values + value_column, values_stride, in_value),
        (forget + head, forget_stride, head >= 0),
        (write + head, write_stride, head >= 0),
    )
    # An infinite rate would make a NaN of a step of 0.
    rate, bias = tl.exp(tl.minimum(tl.load(log_rate + head), 88.0)), tl.load(forget_bias + head)
    for span in range(tl.program_id(0), tl.load(rows + SPAN_COUNT).to(tl.int32), tl.num_programs(0)):
        first, count, source, target, kept = carry_of(rows, span)
        state = tl.load(cells + source * states_stride, mask=in_key & in_value & (source != _FRESH), other=0)
        tl.debug_barrier()
        # Loaded a row ahead, or every step would wait for memory.
        coming = _row_of(columns, first, count > 0)
        for step in range(count):
            key, query, value, forgetting, writing = coming
            coming = _row_of(columns, first + step + 1, step + 1 < count)
            key = _unit(key)
            state *= tl.exp(-rate * _softplus(forgetting + bias))
            change = (value - tl.sum(state * key, 1, keep_dims=True)) * activate(writing, "sigmoid", 0, 0)
            state += change * key
            result = tl.sum(state * _unit(query), 1, keep_dims=True) * scale
            tl.store(out + (first + step) * out_stride + value_column, result, mask=in_value)
            if step + 1 == kept:
                tl.store(cells + target * states_stride, state, mask=in_key & in_value)


def record_convolution(space: Workspace, op: Convolve, out: Value) -> None:
    holdings, past = space.holdings, op.taps.shape[1] - 1
    taps = holdings.constant(op.taps.changed(Tensor.t))
    space.program.add(
        lambda size: Launch(
            _convolve,
            (min(size, _SPANS_TOGETHER), triton.cdiv(out.width, _COLUMNS.value)),
            rows=space.rows,
            **strided(x=space[op.x], out=space[out]),
            taps=taps,
            states=holdings.cache[op.state],
            WIDTH=out.width,
            PAST=past,
            PAST_ROWS=triton.next_power_of_2(max(past, 1)),
        )
    )


def record_delta_rule(space: Workspace, op: DeltaRule, out: Value) -> None:
    holdings, heads = space.holdings, op.forget.width
    inputs = {name: space[getattr(op, name)] for name in ("values", "queries", "keys", "forget", "write")}
    space.program.add(
        lambda size: Launch(
            _delta_rule,
            (min(size, _SPANS_TOGETHER), triton.cdiv(out.width // heads, _VALUES.value), heads),
            rows=space.rows,
            **strided(**inputs, out=space[out], states=holdings.cache[op.state]),
            log_rate=holdings.constant(op.log_rate),
            forget_bias=holdings.constant(op.forget_bias),
            scale=op.key_size**-0.5,
            GROUP=heads * op.key_size // op.keys.width,
            KEY_SIZE=op.key_size,
            VALUE_SIZE=out.width // heads,
            KEYS=triton.next_power_of_2(op.key_size),
            num_warps=1,
        )
    )
