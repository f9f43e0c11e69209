"""The micro-kernel behind matmul and both products of attention.

    c[rows, 32] (+)= a[rows, depth] @ b[depth, 32]

Each output is one chain of FMAs in order of depth. A chain that is stored and continued by a later
call has the same bits, so callers may cut the depth wherever it suits the caches.

`b` points to floats, or to integer words that hold the bfloat16 of column i in their low half and of
column i + 16 in their high half.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from logitline_worker.kernels.cpu.host import WIDE_REGISTERS
from logitline_worker.kernels.cpu.simd import (
    FLOATS,
    I32,
    I64,
    INTS,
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

# The sums must stay in registers: AVX-512 has 32 that hold a vector each, AVX2 16 that hold half of one.
# A tile taller than _WHOLE_PANEL_ROWS takes the panel's two vectors in two passes.
TILE_ROWS, _WHOLE_PANEL_ROWS = (8, 8) if WIDE_REGISTERS else (6, 2)


def _emit_columns(builder: Any, b: Any, step: Any, column: int) -> Any:
    """b[step, column : column + 16] as float32."""
    if b.type.pointee != I32:
        place = builder.add(builder.mul(step, I64(PANEL)), I64(column))
        return emit_load(builder, builder.gep(b, [place]), FLOATS.llvm)
    words = emit_load(builder, builder.gep(b, [builder.mul(step, I64(LANES))]), INTS.llvm)
    if column:
        return builder.bitcast(builder.and_(words, emit_splat(builder, I32(-1 << 16))), FLOATS.llvm)
    return builder.bitcast(builder.shl(words, emit_splat(builder, I32(16))), FLOATS.llvm)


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
        vectors = {column: _emit_columns(builder, b, loop.index, column) for column in columns}
        for _ in columns:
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


def _pass_function(module: ir.Module, rows: int, columns: list[int], values: list[Any]) -> ir.Function:
    """A function of its own: inlined, the passes would crowd each other's pointers out of the registers."""
    signature = ir.FunctionType(I64, [value.type for value in values])
    function = ir.Function(module, signature, module.get_unique_name("tile_pass"))
    function.linkage = "internal"
    function.attributes.add("noinline")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(_emit_pass(builder, rows, columns, list(function.args)))
    return function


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
            for columns in [[0, LANES]] if height <= _WHOLE_PANEL_ROWS else [[0], [LANES]]:
                values[-2] = builder.call(_pass_function(builder.module, height, columns, values), values)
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
