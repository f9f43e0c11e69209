"""out[rows, outputs] = finish(x[rows, inputs] @ weights + bias).

Each output is one chain of FMAs over the inputs in order, from 0; then the bias is added. An item
is one block of rows by one panel.
"""

import numpy as np

from logitline_worker.kernels.cpu.maths import exp
from logitline_worker.kernels.cpu.rows import ROW_BLOCK
from logitline_worker.kernels.cpu.simd import (
    LANES,
    Pointer,
    Record,
    Vec,
    floats,
    fma,
    inline,
    int32s,
    load,
    splat,
    store,
    where,
)
from logitline_worker.kernels.cpu.tile import PANEL, multiply
from logitline_worker.kernels.cpu.weights import (
    PACKED,
    UNIT,
    WEIGHTS,
    first_escape,
    high_outputs,
    low_outputs,
    panel_address,
    unpack_unit,
    widen,
)

IDENTITY, SILU, GELU = range(3)

MATMUL = np.dtype(
    [("weights", WEIGHTS)]
    + [
        (name, "i8")
        for name in ("panels", "bias", "activation", "gated", "add", "x", "x_stride", "out", "out_stride")
    ]
)

# Inputs widened at a time. A few rows want them in the L1 cache; many rows want long chains.
_SHALLOW, _DEEP, _FEW_ROWS = 96, 768, 36
SCRATCH_FLOATS = (_DEEP + ROW_BLOCK) * PANEL


@inline
def _activate(x: Vec, activation: int) -> Vec:
    if activation == IDENTITY:
        return x
    # Both are x * sigmoid(t): GELU's tanh form has t = 2 sqrt(2 / pi) (x + 0.044715 x^3).
    minus_t = x * -1.0 if activation == SILU else x * fma(x * x, -0.0713548162726, -1.5957691216057)
    return x / (exp(where(minus_t > 64.0, 64.0, minus_t)) + 1.0)


@inline
def _add_input(x: float, words: Vec, low: Vec, high: Vec) -> tuple[Vec, Vec]:
    return fma(x, low_outputs(words), low), fma(x, high_outputs(words), high)


@inline
def _one_row(weights: Record, panel: int, x: Pointer, sums: Pointer) -> None:
    """The same chains with the weights unpacked in registers, which a lone row cannot share."""
    low = high = splat(0.0)
    base, escape = int32s(weights.bases)[panel], first_escape(weights, panel)
    units = weights.inputs // UNIT
    for unit in range(units):
        a, b, c, d, escape = unpack_unit(weights, panel * units + unit, base, escape)
        low, high = _add_input(x[UNIT * unit], a, low, high)
        low, high = _add_input(x[UNIT * unit + 1], b, low, high)
        low, high = _add_input(x[UNIT * unit + 2], c, low, high)
        low, high = _add_input(x[UNIT * unit + 3], d, low, high)
    store(sums, low)
    store(sums + LANES, high)


@inline
def _finish(job: Record, panel: int, sums: Pointer, out: Pointer) -> None:
    bias = floats(job.bias) + panel * PANEL
    if job.gated:
        # A gated panel holds 16 gates and their 16 up projections.
        gate = _activate(load(sums) + load(bias), job.activation)
        store(out + panel * LANES, gate * (load(sums + LANES) + load(bias + LANES)))
        return
    for column in range(0, PANEL, LANES):
        value = _activate(load(sums + column) + load(bias + column), job.activation)
        place = out + panel * PANEL + column
        store(place, load(place) + value if job.add else value)


def matmul(job: Record, rows: Record, item: int, scratch: Pointer) -> None:
    weights = job.weights
    block, panel = divmod(item, job.panels)
    first = rows.count * block // rows.blocks
    count = rows.count * (block + 1) // rows.blocks - first
    x = floats(job.x) + first * job.x_stride
    sums = scratch + _DEEP * PANEL
    if count == 1 and weights.bits == PACKED:
        _one_row(weights, panel, x, sums)
    else:
        chunk = _SHALLOW if count <= _FEW_ROWS else _DEEP
        escape = first_escape(weights, panel)
        for start in range(0, weights.inputs, chunk):
            depth = min(chunk, weights.inputs - start)
            values, escape = widen(weights, panel, start, depth, escape, scratch)
            ahead = panel_address(weights, panel, start + depth)
            size = ahead - panel_address(weights, panel, start)
            multiply(
                count, x + start, job.x_stride, values, depth, sums, PANEL, start == 0, ahead + 4096, size
            )
    for row in range(count):
        _finish(job, panel, sums + row * PANEL, floats(job.out) + (first + row) * job.out_stride)
