"""The integer micro-kernel.

For each block in order, an output's products are summed exactly. That sum, as a float32, times the product
of the two scales, is added by one FMA. Where there are offsets, a second adds theirs times the inputs' sum.
"""

from collections.abc import Callable
from functools import partial, reduce
from itertools import chain, product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from logitline_worker.backends.cpu.held import STREAM_AHEAD
from logitline_worker.backends.cpu.host import FEATURES, WIDE_REGISTERS
from logitline_worker.backends.cpu.integers.blocks import PAIRS, Block, emit_at
from logitline_worker.backends.cpu.integers.rounding import CHUNK, CHUNK_BYTES, TAIL_BYTES
from logitline_worker.backends.cpu.integers.strips import ROUNDED, SCHEMES, UNPACKED, block_bytes
from logitline_worker.backends.cpu.memory import CACHE_LINE
from logitline_worker.backends.cpu.simd import (
    FLOATS,
    I32,
    I64,
    INTS,
    LANES,
    call_llvm,
    emit_fma,
    emit_prefetch,
    emit_splat,
    emit_store,
    instruction,
)
from logitline_worker.backends.cpu.tile import PANEL
from logitline_worker.graph.quantized import Scheme

# The sums must stay in registers. So few rows as STREAM_ROWS cannot repay writing a strip's codes out.
TILE_ROWS, STRIPS_AT_ONCE = (8, 2) if WIDE_REGISTERS else (6, 1)
STREAM_ROWS = 8 if WIDE_REGISTERS else 4
_FUSES = WIDE_REGISTERS and "+avx512vnni" in FEATURES  # products and their sum
TILED = [*UNPACKED, ROUNDED]
PREFETCH_STEPS = 2  # a tile prefetches once in so many steps
_BYTES = cgutils.voidptr_t


def _emit_dot(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    """Adds to each lane the products of a pair."""

    def pick(vector: Any, places: range, other: Any = None) -> Any:
        return builder.shuffle_vector(vector, other or vector, ir.VectorType(I32, len(places))(list(places)))

    def add(sums: Any, products: Any) -> Any:
        """Out of LLVM's sight, which would put off all additions until their terms no longer fit."""
        opaque = ir.FunctionType(sums.type, [sums.type])
        return builder.asm(opaque, "", "=v,0", [builder.add(sums, products)], side_effect=True)

    if _FUSES:
        words = (builder.bitcast(each, INTS.llvm) for each in (a, b))
        return call_llvm(builder, "llvm.x86.avx512.vpdpwssd.512", INTS.llvm, sums, *words)
    if WIDE_REGISTERS and "+avx512bw" in FEATURES:
        return add(sums, call_llvm(builder, "llvm.x86.avx512.pmaddw.d.512", INTS.llvm, a, b))
    if "+avx2" in FEATURES:
        half, halves = ir.VectorType(I32, LANES // 2), []
        for first in 0, half.count:
            pairs = (pick(each, range(2 * first, 2 * first + LANES)) for each in (a, b))
            products = call_llvm(builder, "llvm.x86.avx2.pmadd.wd", half, *pairs)
            halves.append(add(pick(sums, range(first, first + half.count)), products))
        return pick(halves[0], range(LANES), halves[1])
    for first in range(2):
        wide = (builder.sext(pick(each, range(first, 2 * LANES, 2)), INTS.llvm) for each in (a, b))
        sums = builder.add(sums, builder.mul(*wide))
    return sums


def _emit_fence(builder: Any) -> None:
    """No instruction. It keeps LLVM from hoisting loads, which would crowd the sums out of the registers."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def _emit_steps(
    builder: Any, rows: list[Any], blocks: list[Block], steps: range, sums: dict[Any, list[Any]]
) -> None:
    for step in steps:
        codes = [block.codes(step) for block in blocks]
        for row, x in enumerate(rows):
            _emit_fence(builder)
            pair = builder.bitcast(emit_splat(builder, emit_at(builder, x, 4 * step, I32)), PAIRS)
            for strip, own in enumerate(codes):
                total = sums[row, strip][step % len(sums[row, strip])]
                builder.store(_emit_dot(builder, builder.load(total), pair, own), total)


def _emit_pass(scheme: Scheme, height: int, width: int, streams: bool, builder: Any, *values: Any) -> None:
    """`height` rows by `width` strips. `other` is the second's blocks or, in a stream, the strip's runs."""
    x, x_stride, start, other, count, out, *ahead, ahead_step = values
    x, start, other, out = (builder.inttoptr(each, _BYTES) for each in (x, start, other, out))
    steps, places = scheme.block // 2, list(product(range(height), range(width)))
    chains = max(4 // len(places), 1) if _FUSES else 1  # few would wait for their own products
    sums = {place: [cgutils.alloca_once(builder, INTS.llvm) for _ in range(chains)] for place in places}
    # A turn of the inner loop ends where a word does.
    turn = PREFETCH_STEPS if not streams else 4 if height > 2 and scheme.bits % 4 == 0 else 16
    fetched = cgutils.alloca_once_value(builder, I64(0))
    with cgutils.for_range(builder, count) as loop:
        own = builder.mul(
            builder.urem(loop.index, I64(CHUNK // scheme.block)), I64(2 * scheme.block + TAIL_BYTES)
        )
        own = builder.add(own, builder.mul(builder.udiv(loop.index, I64(CHUNK // scheme.block)), x_stride))
        rows = [builder.gep(x, [builder.add(own, I64(row * CHUNK_BYTES))]) for row in range(height)]
        offset = builder.mul(loop.index, I64(block_bytes(scheme)))
        starts = [builder.gep(each, [offset]) for each in (start, other)[:width]]
        blocks = [Block(builder, scheme, each, other, loop.index) for each in starts]
        for total in (total for each in sums.values() for total in each):
            builder.store(INTS.llvm(None), total)
        for line in range(0, block_bytes(scheme) * streams, CACHE_LINE):
            emit_prefetch(builder, builder.add(builder.ptrtoint(starts[0], I64), I64(STREAM_AHEAD + line)))
        with cgutils.for_range_slice(builder, I64(0), I64(steps), I64(turn)) as (step, _):
            for address in ahead[:width]:
                emit_prefetch(builder, builder.add(address, builder.load(fetched)))
            builder.store(builder.add(builder.load(fetched), ahead_step), fetched)
            later = [
                builder.gep(each, [builder.mul(step, I64(CACHE_LINE * scheme.bits // 16))]) for each in starts
            ]
            shifted = [builder.gep(row, [builder.mul(step, I64(4))]) for row in rows]
            _emit_steps(builder, shifted, [Block(builder, scheme, each) for each in later], range(turn), sums)
        _keep_rolled(builder)
        factors = [block.factors() for block in blocks]
        for row, strip in places:
            scale, total = (
                emit_splat(builder, emit_at(builder, rows[row], 2 * scheme.block + tail, ir.FloatType()))
                for tail in (0, 4)
            )
            exact = builder.sitofp(reduce(builder.add, map(builder.load, sums[row, strip])), FLOATS.llvm)
            place = builder.gep(out, [I64(4 * (row * PANEL + strip * LANES))])
            value = emit_fma(
                builder,
                exact,
                builder.fmul(scale, factors[strip][0]),
                emit_at(builder, place, 0, FLOATS.llvm),
            )
            emit_store(
                builder,
                place,
                emit_fma(builder, total, factors[strip][1], value) if scheme.has_offsets else value,
            )


def _keep_rolled(builder: Any) -> None:
    """The loop that has just ended. Unrolled, it would only take longer to compile."""
    module, body = builder.module, builder.function.blocks[-2]
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    loop = module.add_metadata([ir.MetaDataString(module, module.get_unique_name("loop")), hint])
    loop.operands = (loop, hint)
    body.terminator.set_metadata("llvm.loop", loop)


def _emit_unpacking(
    scheme: Scheme, builder: Any, start: Any, runs: Any, first: Any, count: Any, out: Any, stride: Any
) -> None:
    start, runs, out = (builder.inttoptr(each, _BYTES) for each in (start, runs, out))
    with cgutils.for_range(builder, count) as loop:
        number = builder.add(first, loop.index)
        block = Block(
            builder, scheme, builder.gep(start, [builder.mul(number, I64(block_bytes(scheme)))]), runs, number
        )
        target = builder.gep(out, [builder.mul(loop.index, stride)])
        # Another strip of its matrix may have offsets.
        factors = [*block.factors(), FLOATS.llvm(None)][:2]
        for place, vector in enumerate(chain(map(block.codes, range(scheme.block // 2)), factors)):
            emit_store(builder, builder.gep(target, [I64(place * CACHE_LINE)]), vector)


def _one_of(cases: list[Callable[..., None]], arity: int) -> Any:
    """Calls a case, by its number, with a tuple of integers. Inlined, they would crowd the registers."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        module, arguments = builder.module, cgutils.unpack_tuple(builder, values[1])
        switch = builder.switch(values[0], done := builder.append_basic_block())
        for number, case in enumerate(cases):
            function = ir.Function(
                module, ir.FunctionType(ir.VoidType(), [I64] * arity), module.get_unique_name("case")
            )
            function.linkage = "internal"
            function.attributes.add("noinline")
            case(body := ir.IRBuilder(function.append_basic_block()), *function.args)
            body.ret_void()
            switch.add_case(I64(number), block := builder.append_basic_block())
            builder.position_at_end(block)
            builder.call(function, arguments)
            builder.branch(done)
        builder.position_at_end(done)

    def typer(context: Any, case: Any, arguments: Any) -> Any:
        return types.void(types.int64, types.UniTuple(types.int64, arity)), emit

    return instruction(typer)


stream = _one_of(
    [partial(_emit_pass, scheme, height + 1, 1, True) for scheme in SCHEMES for height in range(STREAM_ROWS)],
    7,
)
tile = _one_of(
    [
        partial(_emit_pass, scheme, height + 1, STRIPS_AT_ONCE, False)
        for scheme in TILED
        for height in range(TILE_ROWS)
    ],
    9,
)
unpack = _one_of([partial(_emit_unpacking, scheme) for scheme in SCHEMES], 6)
