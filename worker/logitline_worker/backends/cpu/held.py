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
STREAM_AHEAD = 8192  # bytes from a read to its prefetch

Pair = tuple[Vec, Vec]  # one input's weights for a panel's low and high outputs


@instruction
def held_sums(context: Any) -> Any:
    """Zeros [HELD_ROWS, 32] on the stack. They become registers if all loops over them have fixed lengths."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        zeros = ir.ArrayType(FLOATS.llvm, 2 * HELD_ROWS)(None)
        return builder.bitcast(cgutils.alloca_once_value(builder, zeros), ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(), emit


@inline
def is_held(row: int, count: int) -> bool:
    """Loops go over all HELD_ROWS and ask this. The first is certain, so the others reuse its widening."""
    return row == 0 or row < count


@inline
def add_input(held: Pointer, row: int, x: float, weights: Pair) -> None:
    sums = held + row * PANEL
    store(sums, fma(x, weights[0], load(sums)))
    store(sums + LANES, fma(x, weights[1], load(sums + LANES)))


@inline
def write_held(held: Pointer, sums: Pointer) -> None:
    for index in range(0, HELD_ROWS * PANEL, LANES):
        store(sums + index, load(held + index))
