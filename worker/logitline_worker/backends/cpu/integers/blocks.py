"""Emits the reading of one block of a strip, for any scheme."""

from typing import Any

from llvmlite import ir

from logitline_worker.backends.cpu.host import CONVERTS_HALVES
from logitline_worker.backends.cpu.integers.rounding import SUM_DIVISOR
from logitline_worker.backends.cpu.integers.strips import UNPACKED, code_bytes, factor_bytes, run_bytes
from logitline_worker.backends.cpu.memory import CACHE_LINE
from logitline_worker.backends.cpu.simd import FLOATS, I32, I64, INTS, LANES, call_llvm, emit_load
from logitline_worker.graph.quantized import RUN, Scheme

_I8, _I16 = ir.IntType(8), ir.IntType(16)
PAIRS = ir.VectorType(_I16, 2 * LANES)  # two neighbouring inputs' codes for each output


def emit_at(builder: Any, pointer: Any, offset: Any, kind: ir.Type) -> Any:
    """What lies so many bytes past a pointer to bytes."""
    return emit_load(
        builder, builder.gep(pointer, [I64(offset) if isinstance(offset, int) else offset]), kind
    )


def _all(vector: ir.VectorType, value: float) -> Any:
    return vector([value] * vector.count)


class Block:
    def __init__(
        self, builder: Any, scheme: Scheme, start: Any, runs: Any = None, number: Any = None
    ) -> None:
        """`start` points to the block, which has this `number` in the strip that starts at `runs`."""
        self._builder, self._scheme, self._start, self._runs, self._number = (
            builder,
            scheme,
            start,
            runs,
            number,
        )

    def codes(self, step: int) -> Any:
        """Of inputs 2 * step and the next."""
        builder, bits = self._builder, self._scheme.bits
        word, low = divmod(step * bits, 16)
        on_top = emit_at(builder, self._start, word * CACHE_LINE, PAIRS)
        if (beyond := low + bits - 16) > 0:
            rest = emit_at(builder, self._start, (word + 1) * CACHE_LINE, PAIRS)
            on_top = builder.or_(
                builder.lshr(on_top, _all(PAIRS, beyond)), builder.shl(rest, _all(PAIRS, 16 - beyond))
            )
        else:
            on_top = builder.shl(on_top, _all(PAIRS, -beyond))
        if self._scheme.factor == "exponent":
            return self._doubled_floats(on_top)
        codes = (builder.lshr if self._scheme.has_offsets else builder.ashr)(on_top, _all(PAIRS, 16 - bits))
        if self._scheme.factor != "int8":
            return codes
        scales = builder.sext(self._factor(step // 8, _I8), ir.VectorType(_I16, LANES))
        twice = ir.VectorType(I32, PAIRS.count)([place // 2 for place in range(PAIRS.count)])
        return builder.mul(codes, builder.shuffle_vector(scales, scales, twice))

    def factors(self) -> list[Any]:
        """The scales, and any offsets, which are multiplied by what the inputs' sums were divided by."""
        factors = [self._as_floats(place) for place in range(1 + self._scheme.has_offsets)]
        if self._scheme.has_offsets and self._scheme not in UNPACKED:
            factors[1] = self._builder.fmul(factors[1], _all(FLOATS.llvm, SUM_DIVISOR))
        return factors

    def _as_floats(self, place: int) -> Any:
        builder = self._builder
        match self._scheme.factor:
            case "float32":
                return self._factor(place, ir.FloatType())
            case "float16":
                return self._widened(self._factor(place, _I16))
            case "uint8":
                return builder.fmul(
                    self._of_run(place), builder.uitofp(self._factor(place, _I8), FLOATS.llvm)
                )
            case "int8":
                return self._of_run(place)
            case "exponent":  # 2^(s - 127), of which that of 0 is subnormal, and halved for the doubled codes
                bits = builder.shl(builder.zext(self._factor(place, _I8), INTS.llvm), _all(INTS.llvm, 23))
                bits = call_llvm(builder, "llvm.smax.v16i32", INTS.llvm, bits, _all(INTS.llvm, 1 << 22))
                return builder.fmul(builder.bitcast(bits, FLOATS.llvm), _all(FLOATS.llvm, 0.5))

    def _factor(self, place: int, kind: ir.Type) -> Any:
        offset = code_bytes(self._scheme) + place * factor_bytes(self._scheme)
        return emit_at(self._builder, self._start, offset, ir.VectorType(kind, LANES))

    def _of_run(self, place: int) -> Any:
        builder = self._builder
        run = builder.mul(
            builder.udiv(self._number, I64(RUN // self._scheme.block)), I64(run_bytes(self._scheme))
        )
        offset = builder.add(run, I64(2 * LANES * place))
        return self._widened(emit_at(builder, self._runs, offset, ir.VectorType(_I16, LANES)))

    def _widened(self, halves: Any) -> Any:
        builder = self._builder
        if CONVERTS_HALVES:
            return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), LANES)), FLOATS.llvm)
        # In a float32's places, a finite float16's bits stand for 2^-112 of its value.
        bits = builder.shl(builder.sext(halves, INTS.llvm), _all(INTS.llvm, 13))
        bits = builder.and_(bits, _all(INTS.llvm, ~(7 << 28)))
        return builder.fmul(builder.bitcast(bits, FLOATS.llvm), _all(FLOATS.llvm, 2.0**112))

    def _doubled_floats(self, on_top: Any) -> Any:
        """A sign, and the magnitudes 0, 1, 2, 3, 4, 6, 8 and 12."""
        builder = self._builder
        number = builder.and_(builder.lshr(on_top, _all(PAIRS, 12)), _all(PAIRS, 7))
        past_4, past_6 = (
            call_llvm(builder, "llvm.usub.sat.v32i16", PAIRS, number, _all(PAIRS, n)) for n in (4, 6)
        )
        magnitude = builder.add(builder.add(number, past_4), builder.add(past_6, past_6))
        return builder.select(
            builder.icmp_signed("<", on_top, PAIRS(None)), builder.neg(magnitude), magnitude
        )
