"""The micro-kernel behind matmul and both products of attention.

    c[rows, 32] (+)= a[rows, depth] @ b[depth, 32]

Each output is one chain of FMAs in order of depth. A chain that is stored and continued by a later
call has the same bits, so callers may cut the depth wherever it suits the caches.

`b` points to floats, or to integer words that hold the bfloat16 of column i in their low half and of
column i + 16 in their high half.
"""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from logitline_worker.backends.cpu.host import WIDE_REGISTERS
from logitline_worker.backends.cpu.memory import CACHE_LINE
from logitline_worker.backends.cpu.simd import (
    FLOATS,
    I32,
    I64,
    INTS,
    LANES,
    Pointer,
    address_of,
    emit_fma,
    emit_load,
    emit_prefetch,
    emit_splat,
    emit_store,
    inline,
    instruction,
    routine,
)

PANEL = 2 * LANES

# The sums must stay in registers: AVX-512 has 32 that hold a vector each, AVX2 16 that hold half of one.
# NEON's 32, which hold a quarter, are as much room as AVX2's.
# A tile taller than _WHOLE_PANEL_ROWS takes the panel's two vectors in two passes.
TILE_ROWS, _WHOLE_PANEL_ROWS = (8, 8) if WIDE_REGISTERS else (6, 2)
# A core that is shared with another thread has few instructions to spare beside the FMAs. So a turn of the
# loop, with its count and its prefetch, takes this many steps of the depth, unless prefetches must be denser.
_LONG_TURN = 4
LISTED_BYTES = 4 * CACHE_LINE  # that are prefetched from each address of a list
_FRACTION = 8  # bits, of a place in such a list


def _emit_columns(builder: Any, b: Any, step: Any, column: int) -> Any:
    """b[step, column : column + 16] as float32."""
    if b.type.pointee != I32:
        place = builder.add(builder.mul(step, I64(PANEL)), I64(column))
        return emit_load(builder, builder.gep(b, [place]), FLOATS.llvm)
    words = emit_load(builder, builder.gep(b, [builder.mul(step, I64(LANES))]), INTS.llvm)
    if column:
        return builder.bitcast(builder.and_(words, emit_splat(builder, I32(-1 << 16))), FLOATS.llvm)
    return builder.bitcast(builder.shl(words, emit_splat(builder, I32(16))), FLOATS.llvm)


def _emit_plain_prefetch(builder: Any, address: Any, following: Any) -> None:
    emit_prefetch(builder, address)


def _emit_listed_prefetch(builder: Any, place: Any, following: Any) -> None:
    entry, next_entry = (builder.lshr(each, I64(_FRACTION)) for each in (place, following))
    with builder.if_then(builder.icmp_unsigned("!=", entry, next_entry)):
        address = builder.load(builder.inttoptr(builder.shl(entry, I64(3)), I64.as_pointer()))
        for line in range(0, LISTED_BYTES, CACHE_LINE):
            emit_prefetch(builder, builder.add(address, I64(line)))


def _emit_pass(builder: Any, rows: int, columns: list[int], turn: int, fetch: Any, values: list[Any]) -> Any:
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

    def emit_step(step: Any) -> None:
        vectors = {column: _emit_columns(builder, b, step, column) for column in columns}
        for row in range(rows):
            factor = emit_splat(builder, builder.load(builder.gep(a_rows[row], [step])))
            for column in columns:
                total = sums[row, column]
                builder.store(emit_fma(builder, factor, vectors[column], builder.load(total)), total)

    with cgutils.for_range_slice(builder, I64(0), depth, I64(turn)) as (first, _):
        for _ in columns:
            address = builder.load(next_ahead)
            fetch(builder, address, following := builder.add(address, ahead_step))
            builder.store(following, next_ahead)
        for offset in range(turn):
            emit_step(builder.add(first, I64(offset)))
    for key, place in places.items():
        emit_store(builder, place, builder.load(sums[key]))
    return builder.load(next_ahead)


def _emit_tile(builder: Any, rows: int, turn: int, fetch: Any, values: list[Any]) -> None:
    """Each pass is a function: inlined, they would crowd each other's pointers out of the registers."""
    module, signature = builder.module, ir.FunctionType(I64, [value.type for value in values])
    for columns in [[0, LANES]] if rows <= _WHOLE_PANEL_ROWS else [[0], [LANES]]:
        function = ir.Function(module, signature, module.get_unique_name("tile_pass"))
        function.linkage = "internal"
        function.attributes.add("noinline")
        body = ir.IRBuilder(function.append_basic_block())
        body.ret(_emit_pass(body, rows, columns, turn, fetch, list(function.args)))
        values[-2] = builder.call(function, values)


def _tile_with(turns: tuple[int, ...], fetch: Any) -> Any:
    @instruction
    def tile(
        context: Any,
        rows: Any,
        turn: Any,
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
            asked_height, asked_turn, *values = arguments
            switch = builder.switch(builder.add(builder.mul(asked_height, I64(_LONG_TURN)), asked_turn), done)
            for height, turn in product(range(1, TILE_ROWS + 1), turns):
                switch.add_case(I64(height * _LONG_TURN + turn), block := builder.append_basic_block())
                builder.position_at_end(block)
                _emit_tile(builder, height, turn, fetch, values.copy())
                builder.branch(done)
            builder.position_at_end(done)

        size = types.int64
        return types.void(size, size, a, size, b, size, c, size, types.boolean, size, size), emit

    return tile


_tile = _tile_with((1, _LONG_TURN), _emit_plain_prefetch)
_listing_tile = _tile_with((_LONG_TURN,), _emit_listed_prefetch)


@inline
def tile_of(rows: int, tiles: int, number: int) -> tuple[int, int]:
    """Its first row and its height. Heights are even, since a last tile of one row would wait on its FMAs."""
    lowest, taller = divmod(rows, tiles)
    return number * lowest + min(number, taller), lowest + (number < taller)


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
    sparse = depth % _LONG_TURN == 0 and ahead_bytes * _LONG_TURN <= 2 * depth * tiles * CACHE_LINE
    turn = _LONG_TURN if sparse else 1
    prefetches = 2 * depth // turn  # in one tile
    ahead_step = -(-ahead_bytes // (tiles * prefetches))
    for tile in range(tiles):
        row, height = tile_of(rows, tiles, tile)
        own, out = a + row * a_stride, c + row * c_stride
        _tile(height, turn, own, a_stride, b, depth, out, c_stride, fresh, ahead, ahead_step)
        ahead += prefetches * ahead_step


@routine
def multiply_listing(
    rows: int,
    a: Pointer,
    a_stride: int,
    b: Pointer,
    depth: int,
    c: Pointer,
    fresh: bool,
    listed: Pointer,
    count: int,
) -> None:
    """The same for c[rows, 32]. It prefetches from `count` addresses, or as many as it has turns for."""
    tiles, prefetches = (rows + TILE_ROWS - 1) // TILE_ROWS, 2 * depth // _LONG_TURN
    place = address_of(listed) // 8 << _FRACTION
    step = min((count << _FRACTION) // (tiles * prefetches), 1 << _FRACTION)
    for tile in range(tiles):
        row, height = tile_of(rows, tiles, tile)
        own, out = a + row * a_stride, c + row * PANEL
        _listing_tile(height, _LONG_TURN, own, a_stride, b, depth, out, PANEL, fresh, place, step)
        place += prefetches * step
