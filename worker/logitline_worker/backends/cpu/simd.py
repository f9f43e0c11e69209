"""Vectors and raw pointers for Numba.

A vector always has 16 lanes, and LLVM splits it into whatever registers the host has. That is why
a kernel's bits do not depend on the instruction set.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16

# Names for Numba's types in kernel signatures, where Python's checker cannot follow.
Vec: TypeAlias = Any
Pointer: TypeAlias = Any
Record: TypeAlias = Any
Function = TypeVar("Function", bound=Callable[..., Any])

# Conversions. Numba compiles a routine anew for each type of argument, and for each literal.
boolean: Callable[[Any], Any] = np.bool_
int64: Callable[[Any], Any] = np.int64
float32: Callable[[Any], Any] = np.float32
float64: Callable[[Any], Any] = np.float64

# Without a runtime there are no reference counts, and a division by zero raises nothing.
OPTIONS = {"error_model": "numpy", "_nrt": False}
_INNER = OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def routine(function: Function) -> Function:
    """A function that only kernels call."""
    return njit(**_INNER)(function)  # type: ignore[no-any-return]


def inline(function: Function) -> Function:
    """A routine for inner loops, which must not cost a call."""
    return njit(forceinline=True, **_INNER)(function)  # type: ignore[no-any-return]


def instruction(typer: Callable[..., Any]) -> Callable[..., Any]:
    """A function that emits LLVM code in place: `typer` returns its signature and its emitter."""
    return intrinsic(typer)  # type: ignore[no-any-return]


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, lane: Any, element: ir.Type) -> None:
        self.lane = lane
        self.llvm = ir.VectorType(element, LANES)
        super().__init__(f"Vector({lane})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, vector.llvm)


I32, I64 = ir.IntType(32), ir.IntType(64)
FLOATS = VectorType(types.float32, ir.FloatType())
INTS = VectorType(types.int32, I32)
FLAGS = VectorType(types.boolean, ir.IntType(1))
_VECTOR_OF = {types.float32: FLOATS, types.int32: INTS}


def call_llvm(builder: Any, name: str, result: ir.Type, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def emit_splat(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, I32(0)), empty, INTS.llvm(None))


def emit_load(builder: Any, pointer: Any, vector: ir.Type) -> Any:
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=2)


def emit_store(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=4)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_llvm(builder, "llvm.fma.v16f32", FLOATS.llvm, a, b, c)


def emit_prefetch(builder: Any, address: Any, *, near: bool = False) -> None:
    """Into the L2 cache, which can wait for several times as many lines at once as the `near` one."""
    pointer = builder.inttoptr(address, cgutils.voidptr_t)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3 if near else 2), I32(1))


def _as_vectors(context: Any, builder: Any, kinds: Any, values: Any, vector: VectorType) -> list[Any]:
    """A scalar beside a vector is converted to the lane type and repeated."""
    return [
        value if kind == vector else emit_splat(builder, context.cast(builder, value, kind, vector.lane))
        for kind, value in zip(kinds, values, strict=True)
    ]


def _define_operator(python: Any, on_floats: str | None, on_ints: str, compares: bool = False) -> None:
    @type_callable(python)  # type: ignore[untyped-decorator]
    def _type(context: Any) -> Any:
        def result(left: Any, right: Any) -> Any:
            if isinstance(left, VectorType) and (left == right or isinstance(right, types.Number)):
                return FLAGS if compares else left
            return None

        return result

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = signature.args[0]
        left, right = _as_vectors(context, builder, signature.args, values, vector)
        if compares:
            compare = builder.fcmp_ordered if vector == FLOATS else builder.icmp_signed
            return compare(on_ints, left, right)
        return getattr(builder, on_floats if on_floats and vector == FLOATS else on_ints)(left, right)

    lower_builtin(python, VectorType, VectorType)(emit)
    lower_builtin(python, VectorType, types.Number)(emit)


_define_operator(operator.add, "fadd", "add")
_define_operator(operator.sub, "fsub", "sub")
_define_operator(operator.mul, "fmul", "mul")
_define_operator(operator.truediv, "fdiv", "sdiv")
_define_operator(operator.and_, None, "and_")
_define_operator(operator.or_, None, "or_")
_define_operator(operator.xor, None, "xor")
_define_operator(operator.lshift, None, "shl")
_define_operator(operator.rshift, None, "lshr")
_define_operator(operator.lt, None, "<", compares=True)
_define_operator(operator.le, None, "<=", compares=True)
_define_operator(operator.gt, None, ">", compares=True)
_define_operator(operator.ge, None, ">=", compares=True)
_define_operator(operator.eq, None, "==", compares=True)


@type_callable(operator.add)  # type: ignore[untyped-decorator]
def _type_pointer_step(context: Any) -> Any:
    def result(pointer: Any, step: Any) -> Any:
        return pointer if isinstance(pointer, types.CPointer) and isinstance(step, types.Integer) else None

    return result


@lower_builtin(operator.add, types.CPointer, types.Integer)  # type: ignore[untyped-decorator]
def _emit_pointer_step(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [context.cast(builder, values[1], signature.args[1], types.int64)])


def _unary(source: Any, result: Any, emit: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def typer(context: Any, value: Any) -> Any:
        return result(source), lambda context, builder, signature, values: emit(builder, values[0])

    return instruction(typer)


def _pointer_to(kind: Any, element: ir.Type) -> Callable[..., Any]:
    return _unary(
        types.int64, types.CPointer(kind), lambda b, address: b.inttoptr(address, element.as_pointer())
    )


# From an address to a pointer that can be indexed and stepped.
floats = _pointer_to(types.float32, ir.FloatType())
int32s = _pointer_to(types.int32, I32)
int64s = _pointer_to(types.int64, I64)
int16s = _pointer_to(types.int16, ir.IntType(16))
uint16s = _pointer_to(types.uint16, ir.IntType(16))

prefetch = _unary(types.int64, types.void, emit_prefetch)
prefetch_near = _unary(types.int64, types.void, partial(emit_prefetch, near=True))

splat = _unary(types.float32, FLOATS, emit_splat)
bits_of = _unary(FLOATS, INTS, lambda b, vector: b.bitcast(vector, INTS.llvm))
from_bits = _unary(INTS, FLOATS, lambda b, vector: b.bitcast(vector, FLOATS.llvm))
to_floats = _unary(INTS, FLOATS, lambda b, vector: b.sitofp(vector, FLOATS.llvm))
truncate = _unary(FLOATS, INTS, lambda b, vector: b.fptosi(vector, INTS.llvm))
ones_where = _unary(FLAGS, INTS, lambda b, flags: b.zext(flags, INTS.llvm))
is_nan = _unary(FLOATS, FLAGS, lambda b, vector: b.fcmp_unordered("uno", vector, vector))
# Lane i is bit i.
lane_bits = _unary(FLAGS, types.int64, lambda b, flags: b.zext(b.bitcast(flags, ir.IntType(LANES)), I64))
lowest_bit = _unary(types.int64, types.int64, lambda b, bits: b.cttz(bits, cgutils.true_bit))
splat_int = _unary(types.int32, INTS, emit_splat)
lane_numbers = _unary(
    types.int32, INTS, lambda b, first: b.add(emit_splat(b, first), INTS.llvm(list(range(LANES))))
)
load_halves = _unary(
    types.int64,
    FLOATS,
    lambda b, address: b.fpext(
        emit_load(b, b.inttoptr(address, cgutils.voidptr_t), ir.VectorType(ir.HalfType(), LANES)), FLOATS.llvm
    ),
)


def _fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combine lane i with lane i + 8, then i + 4, i + 2 and i + 1."""
    width = LANES
    while width > 1:
        width //= 2
        low, high = (
            builder.shuffle_vector(
                vector, vector, ir.VectorType(I32, width)(list(range(first, first + width)))
            )
            for first in (0, width)
        )
        vector = combine(low, high)
    return builder.extract_element(vector, I32(0))


lane_sum = _unary(FLOATS, types.float32, lambda b, vector: _fold(b, vector, b.fadd))
lane_count = _unary(INTS, types.int64, lambda b, vector: b.sext(_fold(b, vector, b.add), I64))
lane_max = _unary(
    FLOATS,
    types.float32,
    lambda b, vector: _fold(b, vector, lambda x, y: b.select(b.fcmp_ordered(">", x, y), x, y)),
)


@instruction
def lane(context: Any, vector: Any, index: Any) -> Any:
    return vector.lane(vector, types.int64), lambda _, builder, __, values: builder.extract_element(*values)


@instruction
def load(context: Any, pointer: Any) -> Any:
    vector = _VECTOR_OF[pointer.dtype]
    return vector(pointer), lambda _, builder, __, values: emit_load(builder, values[0], vector.llvm)


@instruction
def store(context: Any, pointer: Any, vector: Any) -> Any:
    return types.void(pointer, vector), lambda _, builder, __, values: emit_store(builder, *values)


@instruction
def fma(context: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c with one rounding. LLVM fuses nothing by itself."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_fma(builder, *_as_vectors(context, builder, signature.args, values, FLOATS))

    return FLOATS(a, b, c), emit


@instruction
def where(context: Any, flags: Any, chosen: Any, otherwise: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(
            values[0], *_as_vectors(context, builder, signature.args[1:], values[1:], FLOATS)
        )

    return FLOATS(flags, chosen, otherwise), emit


@instruction
def address_of(context: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda _, builder, __, values: builder.ptrtoint(values[0], I64)


@instruction
def call(context: Any, address: Any, arguments: Any) -> Any:
    """A kernel that was compiled by itself, with a tuple of integers, pointers and records."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        given = cgutils.unpack_tuple(builder, values[1])
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in given])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), given)

    return types.void(types.int64, arguments), emit


@instruction
def record_at(context: Any, address: Any, index: Any, dtype: Any) -> Any:
    """One element, by reference, of the structured array at `address`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        place = builder.add(values[0], builder.mul(values[1], I64(dtype.dtype.size)))
        return builder.inttoptr(place, context.get_value_type(dtype.dtype))

    return dtype.dtype(types.int64, types.int64, dtype), emit
