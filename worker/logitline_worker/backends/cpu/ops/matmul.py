"""out[rows, outputs] = finish(x[rows, inputs] @ weights + bias).

Each output is one chain of FMAs over the inputs in order, from 0; then come the delta of the row's adapter,
and the bias. For integer weights, integers/ gives the sums. An item is one block of rows by one panel.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from logitline_worker.backends.cpu.activations import ACTIVATION, IDENTITY, activate, activation_fields, gate
from logitline_worker.backends.cpu.adapters import (
    FIND_LATENTS,
    MOST_LISTED,
    add_deltas,
    list_reads,
    record_latents,
)
from logitline_worker.backends.cpu.held import (
    HELD_ROWS,
    STREAM_AHEAD,
    Pair,
    add_input,
    held_sums,
    is_held,
    write_held,
)
from logitline_worker.backends.cpu.integers.record import record_rounding
from logitline_worker.backends.cpu.integers.strips import Strips
from logitline_worker.backends.cpu.integers.sums import INTEGERS
from logitline_worker.backends.cpu.kernel import Kernel, job_type
from logitline_worker.backends.cpu.memory import CACHE_LINE
from logitline_worker.backends.cpu.program import Program, interleaved
from logitline_worker.backends.cpu.rows import ROW_BLOCK
from logitline_worker.backends.cpu.simd import (
    LANES,
    Pointer,
    Record,
    Vec,
    address_of,
    call,
    floats,
    inline,
    int32s,
    int64s,
    load,
    prefetch,
    prefetch_near,
    routine,
    store,
)
from logitline_worker.backends.cpu.tile import LISTED_BYTES, PANEL, multiply, multiply_listing
from logitline_worker.backends.cpu.weights import (
    PACKED,
    UNIT,
    UNIT_BYTES,
    WEIGHTS,
    Panels,
    first_escape,
    high_outputs,
    low_outputs,
    panel_address,
    unpack,
    unpack_unit,
    widen,
)
from logitline_worker.backends.fusion import Matmul
from logitline_worker.graph.ops import Activation
from logitline_worker.graph.values import Value

# Inputs unpacked at a time. A few rows want them in the L1 cache, as words; many rows want long chains, and
# floats that they need not widen tile by tile.
_SHALLOW, _DEEP, _FEW_ROWS = 192, 768, 36
SUMS = _DEEP * PANEL  # where they start in the scratch, after the unpacked weights
# Then come addresses to prefetch for adapters, after room for those of a chunk of weights.
_LISTED = SUMS + ROW_BLOCK * PANEL + 2 * (4 * _DEEP * PANEL // LISTED_BYTES)
SCRATCH_FLOATS = _LISTED + 2 * MOST_LISTED


@inline
def _pair(words: Vec) -> Pair:
    return low_outputs(words), high_outputs(words)


@routine
def _stream(weights: Record, panel: int, count: int, x: Pointer, stride: int, sums: Pointer) -> None:
    held, base, escape = held_sums(), int32s(weights.bases)[panel], first_escape(weights, panel)
    units = weights.inputs // UNIT
    for unit in range(units):
        for line in range(0, UNIT_BYTES, CACHE_LINE):
            prefetch(weights.data + (panel * units + unit) * UNIT_BYTES + STREAM_AHEAD + line)
        a, b, c, d, escape = unpack_unit(weights, panel * units + unit, base, escape)
        for row in range(HELD_ROWS):
            if is_held(row, count):
                own = x + UNIT * unit + row * stride
                add_input(held, row, own[0], _pair(a))
                add_input(held, row, own[1], _pair(b))
                add_input(held, row, own[2], _pair(c))
                add_input(held, row, own[3], _pair(d))
    write_held(held, sums)


@routine
def finish_panel(job: Record, panel: int, first: int, count: int, sums: Pointer) -> None:
    stride, onto_stride = job.out_stride, job.onto_stride
    out = floats(job.out) + first * stride + panel * (LANES if job.gated else PANEL)
    bias = floats(job.bias) + panel * PANEL
    low_bias, high_bias = load(bias), load(bias + LANES)
    if job.gated:
        for row in range(count):
            low, high = load(sums + row * PANEL) + low_bias, load(sums + row * PANEL + LANES) + high_bias
            store(out + row * stride, gate(job.activation, low, high))
        return
    activated, add = job.activation.kind != IDENTITY, job.onto != 0
    onto = floats(job.onto) + first * onto_stride + panel * PANEL
    for row in range(count):
        low, high = load(sums + row * PANEL) + low_bias, load(sums + row * PANEL + LANES) + high_bias
        if activated:
            low, high = activate(job.activation, low), activate(job.activation, high)
        if add:
            low, high = load(onto + row * onto_stride) + low, load(onto + row * onto_stride + LANES) + high
        store(out + row * stride, low)
        store(out + row * stride + LANES, high)


@inline
def _multiply(
    count: int,
    x: Pointer,
    stride: int,
    b: Pointer,
    depth: int,
    fresh: bool,
    ahead: int,
    size: int,
    scratch: Pointer,
    share: tuple[int, int],
) -> None:
    """Prefetches `size` bytes from `ahead` on, and then a share of the list, over whose past it writes."""
    if share[0] == share[1]:
        multiply(count, x, stride, b, depth, scratch + SUMS, PANEL, fresh, ahead, size)
        return
    own = -(-size // LISTED_BYTES)
    listed = int64s(address_of(scratch + _LISTED)) + (share[0] - own)
    for number in range(own):
        listed[number] = ahead + number * LISTED_BYTES
    multiply_listing(count, x, stride, b, depth, scratch + SUMS, fresh, listed, own + share[1] - share[0])


@inline
def sum_panel(
    job: Record, panel: int, first: int, count: int, sums: Pointer, scratch: Pointer, listed: int = 0
) -> None:
    """The chains of `count` rows from `first` on, into sums[count, 32]. So many addresses are `listed`."""
    if job.integral.kernel:
        call(job.integral.kernel, (job.integral, panel, first, count, sums, scratch))
        return
    weights, stride = job.weights, job.x_stride
    x = floats(job.x) + first * stride
    if count <= HELD_ROWS and weights.bits == PACKED:
        _stream(weights, panel, count, x, stride, sums)
        return
    chunk = _SHALLOW if count <= _FEW_ROWS else _DEEP
    escape, words = first_escape(weights, panel), int32s(address_of(scratch))
    for start in range(0, weights.inputs, chunk):
        depth = min(chunk, weights.inputs - start)
        ahead = panel_address(weights, panel, start + depth)
        following = min(chunk, weights.inputs - (start + depth) % weights.inputs)
        size = panel_address(weights, panel, start + depth + following) - ahead
        share = listed * start // weights.inputs, listed * (start + depth) // weights.inputs
        if weights.bits == PACKED and count <= _FEW_ROWS:
            escape = unpack(weights, panel, start, depth, escape, words, ahead)
            fetched = min(depth // UNIT * CACHE_LINE, size)
            ahead, size = ahead + fetched, size - fetched
            _multiply(count, x + start, stride, words, depth, start == 0, ahead, size, scratch, share)
        else:
            values, escape = widen(weights, panel, start, depth, escape, scratch)
            _multiply(count, x + start, stride, values, depth, start == 0, ahead, size, scratch, share)


@inline
def prefetch_outputs(job: Record, panel: int, first: int, count: int) -> None:
    width = LANES if job.gated else PANEL
    out = floats(job.out) + first * job.out_stride + panel * width
    for row in range(count):
        prefetch_near(address_of(out + row * job.out_stride))
        prefetch_near(address_of(out + row * job.out_stride + (width - 1)))


def matmul(job: Record, rows: Record, item: int, scratch: Pointer) -> None:
    block, panel = divmod(item, job.panels)
    first = rows.count * block // rows.blocks
    count = rows.count * (block + 1) // rows.blocks - first
    prefetch_outputs(job, panel, first, count)
    adapted, listed = rows.piece_count > 0 and job.site >= 0, 0
    if adapted and count > HELD_ROWS and not job.integral.kernel:
        listed = list_reads(
            rows, job.site, panel, job.panels, first, count, int64s(address_of(scratch + _LISTED))
        )
    sum_panel(job, panel, first, count, scratch + SUMS, scratch, listed)
    if adapted:
        add_deltas(rows, job.site, panel, first, count, scratch + SUMS, listed > 0)
    finish_panel(job, panel, first, count, scratch + SUMS)


MATMUL = job_type(
    "site panels bias gated x x_stride onto onto_stride out out_stride",
    weights=WEIGHTS,
    integral=INTEGERS,
    activation=ACTIVATION,
)
_MATMUL = Kernel(matmul, MATMUL)


def padded_bias(bias: Tensor, *, gated: bool) -> Tensor:
    return torch.nn.functional.pad((interleaved(bias) if gated else bias).float(), (0, -len(bias) % PANEL))


def matrix_fields(program: Program, matrices: Sequence[Panels | Strips], x: Tensor) -> list[dict[str, Any]]:
    """Of a MATMUL record for each of some like matrices. This records any rounding of their inputs."""
    rounding = record_rounding(program, matrices[0], x) if isinstance(matrices[0], Strips) else {}
    return [
        {"panels": each.count, "x": x, "weights": None, "integral": rounding | {"strips": each.table}}
        if isinstance(each, Strips)
        else {"panels": each.count, "x": x, "weights": each.fields, "integral": None}
        for each in matrices
    ]


def finish_fields(bias: Tensor, activation: Activation | None, gated: bool) -> dict[str, Any]:
    """The bias is a padded one."""
    return {"bias": bias, "activation": activation_fields(activation), "gated": gated}


def _record(program: Program, op: Matmul, out: Value) -> None:
    program.holdings.team.reserve_scratch(SCRATCH_FLOATS)
    panels = program.holdings.panels(op.weight, gated=op.gated)
    bias = program.holdings.constant(op.bias)
    bias = padded_bias(torch.zeros(op.weight.shape[0]) if bias is None else bias, gated=op.gated)
    [fields] = matrix_fields(program, [panels], program[op.x])
    fields |= finish_fields(bias, op.activation, op.gated)
    buffers = {"onto": program[op.onto], "out": program[out]}
    if op.layers:
        record_latents(program, program.rows.record, op.site, program[op.x])
    program.add(_MATMUL, "blocks", panels.count, site=op.site, **fields, **buffers)


KERNELS = [_MATMUL, FIND_LATENTS]
RECORDERS = {Matmul: _record}
