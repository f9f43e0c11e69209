"""The integer micro-kernel.

For each block in order, an output's products are summed exactly. That sum, as a float32, times the product
of the two scales, is added by one FMA. Where there are offsets, a second adds theirs times the inputs' sum.
"""

from collections.abc import Callable
from functools import partial, reduce
from itertools import chain, product
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from logitline_worker.backends.cpu.held import STREAM_AHEAD
from logitline_worker.backends.cpu.host import WIDE_REGISTERS
from logitline_worker.backends.cpu.integers.blocks import PAIRS, Block, emit_at
from logitline_worker.backends.cpu.integers.emit import FUSES, emit_dot, emit_fence, keep_rolled, one_of
from logitline_worker.backends.cpu.integers.rounding import CHUNK, CHUNK_BYTES, TAIL_BYTES
from logitline_worker.backends.cpu.integers.strips import ROUNDED, SCHEMES, UNPACKED, block_bytes
from logitline_worker.backends.cpu.memory import CACHE_LINE
from logitline_worker.backends.cpu.simd import (
    FLOATS,
    I32,
    I64,
    INTS,
    LANES,
    emit_fma,
    emit_prefetch,
    emit_splat,
    emit_store,
)
from logitline_worker.backends.cpu.tile import PANEL
from logitline_worker.graph.quantized import Scheme

# The sums must stay in registers, in a stream also beside the codes that it unpacks on the way.
TILE_ROWS, STRIPS_AT_ONCE = (8, 2) if WIDE_REGISTERS else (6, 1)
STREAM_ROWS = 8 if WIDE_REGISTERS else 4
TILED = [*UNPACKED, ROUNDED]
PREFETCH_STEPS = 2  # a tile prefetches once in so many steps, each of which is two inputs
_BYTES = cgutils.voidptr_t

Sums = dict[tuple[int, int], Any]  # by row and strip


def _past(builder: Any, pointer: Any, count: Any, size: int) -> Any:
    return builder.gep(pointer, [builder.mul(count, I64(size))])


def _emit_sums(
    builder: Any, scheme: Scheme, rows: list[Any], starts: list[Any], turn: int, each_turn: Callable[[], None]
) -> Sums:
    """Of one block. A turn of the loop is so many steps, and ends where a word does."""
    places = list(product(range(len(rows)), range(len(starts))))
    chains = max(4 // len(places), 1) if FUSES else 1  # few would wait for their own products
    sums = {at: [cgutils.alloca_once_value(builder, INTS.llvm(None)) for _ in range(chains)] for at in places}
    with cgutils.for_range_slice(builder, I64(0), I64(scheme.block // 2), I64(turn)) as (first, _):
        each_turn()
        later = [_past(builder, start, first, CACHE_LINE * scheme.bits // 16) for start in starts]
        for step in range(turn):
            codes = [Block(builder, scheme, start).codes(step) for start in later]
            for row, x in enumerate(rows):
                emit_fence(builder)
                pair = emit_at(builder, _past(builder, x, first, 4), 4 * step, I32)
                pairs = builder.bitcast(emit_splat(builder, pair), PAIRS)
                for strip, own in enumerate(codes):
                    total = sums[row, strip][step % chains]
                    builder.store(emit_dot(builder, builder.load(total), pairs, own), total)
    keep_rolled(builder)
    return {at: reduce(builder.add, map(builder.load, own)) for at, own in sums.items()}


def _emit_scaling(builder: Any, tails: list[Any], factors: list[list[Any]], sums: Sums, out: Any) -> None:
    """Adds one block's sums to out[rows, 32]."""
    for (row, strip), exact in sums.items():
        scale, total = (
            emit_splat(builder, emit_at(builder, tails[row], at, ir.FloatType())) for at in (0, 4)
        )
        scales, *offsets = factors[strip]
        place = builder.gep(out, [I64(4 * (row * PANEL + strip * LANES))])
        value = emit_at(builder, place, 0, FLOATS.llvm)
        value = emit_fma(builder, builder.sitofp(exact, FLOATS.llvm), builder.fmul(scale, scales), value)
        emit_store(builder, place, emit_fma(builder, total, offsets[0], value) if offsets else value)


def _emit_pass(scheme: Scheme, height: int, width: int, streams: bool, builder: Any, *values: Any) -> None:
    """`height` rows by `width` strips. `other` is the second's blocks or, in a stream, the strip's runs."""
    x, x_stride, start, other, count, out, *ahead, ahead_step = values
    x, start, other, out = (builder.inttoptr(each, _BYTES) for each in (x, start, other, out))
    turn = PREFETCH_STEPS if not streams else 4 if height > 2 and scheme.bits % 4 == 0 else 16
    fetched = cgutils.alloca_once_value(builder, I64(0))
    if streams:  # each turn asks for as much as it reads: a whole block's lines at once would stall it
        size, first = block_bytes(scheme) * 2 * turn // scheme.block, builder.ptrtoint(start, I64)
        ahead = [builder.add(first, I64(STREAM_AHEAD + line)) for line in range(0, size, CACHE_LINE)]
        ahead_step = I64(size)

    def prefetch() -> None:
        for address in ahead if streams else ahead[:width]:
            emit_prefetch(builder, builder.add(address, builder.load(fetched)))
        builder.store(builder.add(builder.load(fetched), ahead_step), fetched)

    with cgutils.for_range(builder, count) as loop:
        chunk, place = (
            divide(loop.index, I64(CHUNK // scheme.block)) for divide in (builder.udiv, builder.urem)
        )
        own = _past(
            builder, builder.gep(x, [builder.mul(chunk, x_stride)]), place, 2 * scheme.block + TAIL_BYTES
        )
        rows = [builder.gep(own, [I64(row * CHUNK_BYTES)]) for row in range(height)]
        starts = [_past(builder, each, loop.index, block_bytes(scheme)) for each in (start, other)[:width]]
        sums = _emit_sums(builder, scheme, rows, starts, turn, prefetch)
        factors = [Block(builder, scheme, each, other, loop.index).factors() for each in starts]
        _emit_scaling(
            builder, [builder.gep(row, [I64(2 * scheme.block)]) for row in rows], factors, sums, out
        )


def _emit_unpacking(
    scheme: Scheme, builder: Any, start: Any, runs: Any, first: Any, count: Any, out: Any, stride: Any
) -> None:
    start, runs, out = (builder.inttoptr(each, _BYTES) for each in (start, runs, out))
    with cgutils.for_range(builder, count) as loop:
        number = builder.add(first, loop.index)
        block = Block(builder, scheme, _past(builder, start, number, block_bytes(scheme)), runs, number)
        target = builder.gep(out, [builder.mul(loop.index, stride)])
        # Another strip of its matrix may have offsets.
        factors = [*block.factors(), FLOATS.llvm(None)][:2]
        for place, vector in enumerate(chain(map(block.codes, range(scheme.block // 2)), factors)):
            emit_store(builder, builder.gep(target, [I64(place * CACHE_LINE)]), vector)


stream = one_of(
    [partial(_emit_pass, scheme, height + 1, 1, True) for scheme in SCHEMES for height in range(STREAM_ROWS)],
    7,
)
tile = one_of(
    [
        partial(_emit_pass, scheme, height + 1, STRIPS_AT_ONCE, False)
        for scheme in TILED
        for height in range(TILE_ROWS)
    ],
    9,
)
unpack = one_of([partial(_emit_unpacking, scheme) for scheme in SCHEMES], 6)
