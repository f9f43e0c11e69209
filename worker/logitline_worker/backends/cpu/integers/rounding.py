"""Rows of floats as blocks of integers.

block     its codes, its scale, and the sum of the values that they stand for, over SUM_DIVISOR
chunk     the blocks of 256 inputs, row after row, so that a tile's rows are at fixed distances
"""

import math
from typing import Any

from llvmlite import ir
from numba import types

from logitline_worker.backends.cpu.integers.strips import INPUT_NORM
from logitline_worker.backends.cpu.kernel import Kernel, job_type
from logitline_worker.backends.cpu.rows import ROW_GROUP
from logitline_worker.backends.cpu.simd import (
    INTS,
    LANES,
    Pointer,
    Record,
    Vec,
    bits_of,
    emit_store,
    float32,
    floats,
    fma,
    inline,
    instruction,
    lane_count,
    lane_sum,
    load,
    splat,
    splat_int,
)

TAIL_BYTES = 8  # the scale and the sum
CHUNK, CHUNK_BYTES = 256, 576  # of one row
SUM_DIVISOR = 64  # so that it cannot overflow
_WHOLE = 1.5 * 2**23  # a sum with this is rounded to an integer, which then stands in its lowest bits
_WHOLE_BITS = 0x4B400000
_LEAST_SQUARES = 2.0**-100  # below it, squares that underflow could make the norm seem too small
_SHRINK = 2.0**-70  # for a block whose squares overflow

# `data_stride` is the bytes from one chunk to the next.
ROUNDING = job_type("width block with_sums data data_stride")


@instruction
def _store_codes(context: Any, address: Any, codes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        short = ir.VectorType(ir.IntType(16), LANES)
        emit_store(builder, builder.inttoptr(values[0], short.as_pointer()), builder.trunc(values[1], short))

    return types.void(types.int64, INTS), emit


@inline
def round_times(x: Pointer, count: int, gain: float, out: int) -> Vec:
    """Write the nearest integers to the products, as int16. Gives each lane's sum."""
    total = splat_int(0)
    for index in range(0, count, LANES):
        codes = bits_of(fma(load(x + index), gain, _WHOLE))
        _store_codes(out + 2 * index, codes)
        total = total + (codes - _WHOLE_BITS)
    return total


@inline
def _squares(x: Pointer, count: int, factor: float) -> Any:
    squares = splat(0.0)
    for index in range(0, count, LANES):
        value = load(x + index) * factor
        squares = fma(value, value, squares)
    return lane_sum(squares)


@inline
def _round_block(x: Pointer, count: int, block: int, with_sums: bool, out: int) -> None:
    shrink, squares = float32(1), _squares(x, count, 1.0)
    if squares == math.inf:
        shrink, squares = float32(_SHRINK), _squares(x, count, _SHRINK)
    norm = math.sqrt(max(squares, float32(_LEAST_SQUARES)))
    gain = float32(INPUT_NORM) / norm * shrink
    # A value that is not finite makes the scale NaN, and with it all of this row's outputs.
    scale = norm * float32(1 / INPUT_NORM) / shrink + (squares - squares)
    total = round_times(x, count, gain, out)
    tail = floats(out + 2 * block)
    tail[0] = scale
    if with_sums:
        tail[1] = float32(lane_count(total)) * float32(1 / SUM_DIVISOR) * scale


@inline
def _round_blocks(job: Record, x: Pointer, block: int, out: int) -> None:
    with_sums = job.with_sums != 0
    for start in range(0, job.width, block):
        own = out + start // CHUNK * job.data_stride + start % CHUNK // block * (2 * block + TAIL_BYTES)
        if start + block <= job.width:
            _round_block(x + start, block, block, with_sums, own)
        else:  # the weights beyond the width are 0, whatever codes they meet
            _round_block(x + start, job.width - start, block, with_sums, own)


def round_rows(job: Record, rows: Record, item: int, scratch: Pointer) -> None:
    for row in range(item * ROW_GROUP, min((item + 1) * ROW_GROUP, rows.count * job.rows_each)):
        x, out = floats(job.x) + row * job.x_stride, job.out.data + row * CHUNK_BYTES
        # A constant size lets the compiler unroll a block.
        if job.out.block == 32:
            _round_blocks(job.out, x, 32, out)
        else:
            _round_blocks(job.out, x, 64, out)


KERNELS = [ROUND_ROWS := Kernel(round_rows, job_type("rows_each x x_stride", out=ROUNDING))]
