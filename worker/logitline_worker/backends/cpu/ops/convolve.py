"""A short causal convolution of each column, and SiLU. A sum is one chain of FMAs, the oldest input first.

An item is a block of columns, for all the rows of one span.
"""

import torch

from logitline_worker.backends.cpu.activations import silu
from logitline_worker.backends.cpu.kernel import Kernel, job_type
from logitline_worker.backends.cpu.program import Program
from logitline_worker.backends.cpu.simd import (
    LANES,
    Pointer,
    Record,
    address_of,
    floats,
    fma,
    inline,
    int32s,
    int64s,
    load,
    prefetch_near,
    splat,
    store,
)
from logitline_worker.backends.interface import FRESH
from logitline_worker.graph.ops import Convolve
from logitline_worker.graph.values import Value

_BLOCK = 512  # columns, whose taps and latest inputs stay in the L1 cache


@inline
def _input(job: Record, x: Pointer, source: int, column: int, step: int, zeros: Pointer) -> Pointer:
    """The block at a span's row `step`, which is negative for the positions before the span."""
    if step >= 0:
        return x + step * job.x_stride
    if source == FRESH:
        return zeros
    return floats(job.states) + source * job.states_stride + (job.length - 1 + step) * job.width + column


def convolve(job: Record, rows: Record, item: int, scratch: Pointer) -> None:
    span, block = divmod(item, job.blocks)
    first = int32s(rows.span_starts)[span]
    count = int32s(rows.span_starts)[span + 1] - first
    carry = int32s(rows.carries) + 3 * span
    source, target, kept = carry[0], carry[1], min(carry[2], count)
    column = block * _BLOCK
    width, length = min(_BLOCK, job.width - column), job.length
    x, taps, taps_stride = floats(job.x) + first * job.x_stride + column, floats(job.taps) + column, job.width
    zeros, inputs = scratch, int64s(address_of(scratch + _BLOCK))
    for index in range(0, width, LANES):
        store(zeros + index, splat(0.0))

    for step in range(count):
        for tap in range(length):
            inputs[tap] = address_of(_input(job, x, source, column, step + 1 - length + tap, zeros))
        out = floats(job.out) + (first + step) * job.out_stride + column
        next_x, next_out = x + (step + 1) * job.x_stride, out + job.out_stride
        for index in range(0, width, LANES):
            prefetch_near(address_of(next_x + index))
            prefetch_near(address_of(next_out + index))
            total = splat(0.0)
            for tap in range(length):
                total = fma(load(floats(inputs[tap]) + index), load(taps + tap * taps_stride + index), total)
            store(out + index, silu(total))

    # The oldest first, so that a target which is the source loses only what has been moved.
    for tap in range(length - 1):
        latest = _input(job, x, source, column, kept + 1 - length + tap, zeros)
        state = floats(job.states) + target * job.states_stride + tap * job.width + column
        for index in range(0, width, LANES):
            store(state + index, load(latest + index))


_CONVOLVE = Kernel(
    convolve, job_type("width blocks length taps states states_stride x x_stride out out_stride")
)


def _record(program: Program, op: Convolve, out: Value) -> None:
    holdings, length, blocks = program.holdings, op.taps.shape[1], -(-out.width // _BLOCK)
    holdings.team.reserve_scratch(_BLOCK + 2 * length)
    program.add(
        _CONVOLVE,
        "spans",
        blocks,
        width=out.width,
        blocks=blocks,
        length=length,
        taps=op.taps.read().T.to(torch.float32, memory_format=torch.contiguous_format, copy=True),
        states=holdings.cache[op.state],
        x=program[op.x],
        out=program[out],
    )


KERNELS = [_CONVOLVE]
RECORDERS = {Convolve: _record}
