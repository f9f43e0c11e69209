"""The micro-kernel behind matmul and both products of attention.

    c[rows, 32] (+)= a[rows, depth] @ b[depth, 32]

Each output is one chain of FMAs in order of depth. A chain that is stored and continued by a later
call has the same bits, so callers may cut the depth wherever it suits the caches.
"""

from typing import Any

from numba import types
from numba.core import cgutils

from logitline_worker.kernels.cpu.host import WIDE_REGISTERS
from logitline_worker.kernels.cpu.simd import (
    FLOATS,
    I64,
    LANES,
    Pointer,
    emit_fma,
    emit_load,
    emit_prefetch,
    emit_splat,
    emit_store,
    instruction,
    routine,
)

PANEL = 2 * LANES

# Vectors of sums that stay in registers: 16 of AVX-512's 32, or 12 of AVX2's 16 half-size ones.
_ACCUMULATORS = 16 if WIDE_REGISTERS else 6
TILE_ROWS = 8 if WIDE_REGISTERS else 6


def _emit_pass(builder: Any, rows: int, columns: list[int], values: list[Any]) -> Any:
    """Run the whole depth for the vectors of b that start at `columns`; returns the next prefetch."""
    a, a_stride, b, depth, c, c_stride, fresh, ahead, ahead_step = values
    places = {
        (row, column): builder.gep(c, [builder.add(builder.mul(c_stride, I64(row)), I64(column))])
        for row in range(rows)
        for column in columns
    }
    sums = {key: cgutils.alloca_once_value(builder, FLOATS.llvm(None)) for key in places}
    with builder.if_then(builder.not_(fresh)):
        for key, place in places.items():
            builder.store(emit_load(builder, place, FLOATS.llvm), sums[key])
    a_rows = [builder.gep(a, [builder.mul(a_stride, I64(row))]) for row in range(rows)]
    next_ahead = cgutils.alloca_once_value(builder, ahead)
    with cgutils.for_range(builder, depth) as loop:
        b_row = builder.gep(b, [builder.mul(loop.index, I64(PANEL))])
        vectors = {}
        for column in columns:
            vectors[column] = emit_load(builder, builder.gep(b_row, [I64(column)]), FLOATS.llvm)
            emit_prefetch(builder, address := builder.load(next_ahead))
            builder.store(builder.add(address, ahead_step), next_ahead)
        for row in range(rows):
            factor = emit_splat(builder, builder.load(builder.gep(a_rows[row], [loop.index])))
            for column in columns:
                total = sums[row, column]
                builder.store(emit_fma(builder, factor, vectors[column], builder.load(total)), total)
    for key, place in places.items():
        emit_store(builder, place, builder.load(sums[key]))
    return builder.load(next_ahead)


@instruction
def _tile(
    context: Any,
    rows: Any,
    a: Any,
    a_stride: Any,
    b: Any,
    depth: Any,
    c: Any,
    c_stride: Any,
    fresh: Any,
    ahead: Any,
    ahead_step: Any,
) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        done = builder.append_basic_block()
        switch = builder.switch(arguments[0], done)
        for height in range(1, TILE_ROWS + 1):
            switch.add_case(I64(height), block := builder.append_basic_block())
            builder.position_at_end(block)
            values = list(arguments[1:])
            for columns in [[0, LANES]] if 2 * height <= _ACCUMULATORS else [[0], [LANES]]:
                values[-2] = _emit_pass(builder, height, columns, values)
            builder.branch(done)
        builder.position_at_end(done)

    size = types.int64
    return types.void(size, a, size, b, size, c, size, types.boolean, size, size), emit


@routine
def multiply(
    rows: int,
    a: Pointer,
    a_stride: int,
    b: Pointer,
    depth: int,
    c: Pointer,
    c_stride: int,
    fresh: bool,
    ahead: int,
    ahead_bytes: int,
) -> None:
    """`fresh` starts the sums at 0. Meanwhile `ahead_bytes` at address `ahead` are prefetched, evenly,
    so that memory works while the FMA units do."""
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    slots = 2 * depth * tiles
    step = (ahead_bytes + slots - 1) // slots
    row = 0
    for tile in range(tiles):
        # Even heights, because a last tile of one row would wait on its own FMAs.
        height = (rows - row) // (tiles - tile)
        start = ahead + min(tile * 2 * depth * step, ahead_bytes)
        _tile(
            height, a + row * a_stride, a_stride, b, depth, c + row * c_stride, c_stride, fresh, start, step
        )
        row += height
