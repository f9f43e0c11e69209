"""What the integer kernels ask of LLVM and of each instruction set. None of it changes a result."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from logitline_worker.backends.cpu.host import FEATURES, WIDE_REGISTERS
from logitline_worker.backends.cpu.simd import (
    I32,
    I64,
    INTS,
    LANES,
    call_llvm,
    instruction,
)

FUSES = WIDE_REGISTERS and "+avx512vnni" in FEATURES  # products and their sum


def emit_dot(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    """Adds to each lane the products of a pair."""

    def pick(vector: Any, places: range, other: Any = None) -> Any:
        return builder.shuffle_vector(vector, other or vector, ir.VectorType(I32, len(places))(list(places)))

    def add(sums: Any, products: Any) -> Any:
        """Out of LLVM's sight, which would put off all additions until their terms no longer fit."""
        opaque = ir.FunctionType(sums.type, [sums.type])
        return builder.asm(opaque, "", "=v,0", [builder.add(sums, products)], side_effect=True)

    if FUSES:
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


def emit_fence(builder: Any) -> None:
    """No instruction. It keeps LLVM from hoisting loads, which would crowd the sums out of the registers."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def keep_rolled(builder: Any) -> None:
    """The loop that has just ended. Unrolled, it would only take longer to compile."""
    module, body = builder.module, builder.function.blocks[-2]
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    loop = module.add_metadata([ir.MetaDataString(module, module.get_unique_name("loop")), hint])
    loop.operands = (loop, hint)
    body.terminator.set_metadata("llvm.loop", loop)


def one_of(cases: list[Callable[..., None]], arity: int) -> Any:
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
