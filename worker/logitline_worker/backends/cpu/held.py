"""The sums of a few rows, held in registers while a panel streams past and is widened on the way.

So few rows cannot repay writing the weights out for tile.py. The chains are the same.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from logitline_worker.backends.cpu.host import WIDE_REGISTERS
from logitline_worker.backends.cpu.simd import (
    FLOATS,
    LANES,
    Pointer,
    Vec,
    fma,
    inline,
    instruction,
    load,
    store,
)
from logitline_worker.backends.cpu.tile import PANEL

HELD_ROWS = 8 if WIDE_REGISTERS else 1
STREAM_AHEAD = 2048  # bytes from a read to its prefetch

Pair = tuple[Vec, Vec]  # one input's weights for a panel's low and high outputs


@instruction
def held_sums(context: Any) -> Any:
    """Zeros [HELD_ROWS, 32] on the stack. They become registers, as the loops below have fixed lengths."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        zeros = ir.ArrayType(FLOATS.llvm, 2 * HELD_ROWS)(None)
        return builder.bitcast(cgutils.alloca_once_value(builder, zeros), ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(), emit


@inline
def add_inputs(
    held: Pointer, count: int, x: Pointer, stride: int, a: Pair, b: Pair, c: Pair, d: Pair
) -> None:
    """Continue the chains of `count` rows, at least one, by four inputs."""
    for row in range(HELD_ROWS):
        if row == 0 or row < count:
            own, sums = x + row * stride, held + row * PANEL
            low, high = fma(own[0], a[0], load(sums)), fma(own[0], a[1], load(sums + LANES))
            low, high = fma(own[1], b[0], low), fma(own[1], b[1], high)
            low, high = fma(own[2], c[0], low), fma(own[2], c[1], high)
            store(sums, fma(own[3], d[0], low))
            store(sums + LANES, fma(own[3], d[1], high))


@inline
def write_held(held: Pointer, sums: Pointer) -> None:
    for index in range(0, HELD_ROWS * PANEL, LANES):
        store(sums + index, load(held + index))
