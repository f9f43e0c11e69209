"""A mixture of experts: copy the rows so that each expert's lie together, multiply twice, and mix.

The products are matmul's, so a row's bits do not depend on which rows share its expert. A row's results are
then mixed by one chain of FMAs in the route's order, from 0. An expert without rows is never read.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from logitline_worker.backends.cpu.adapters import DELTAS, add_deltas, record_latents
from logitline_worker.backends.cpu.integers.packing import store_strips
from logitline_worker.backends.cpu.integers.strips import Strips
from logitline_worker.backends.cpu.kernel import Kernel, job_type, pack
from logitline_worker.backends.cpu.memory import allocate
from logitline_worker.backends.cpu.mxfp4 import MXFP4, store_mxfp4, sum_mxfp4
from logitline_worker.backends.cpu.ops.matmul import (
    MATMUL,
    SCRATCH_FLOATS,
    SUMS,
    finish_fields,
    finish_panel,
    matrix_fields,
    padded_bias,
    prefetch_outputs,
    sum_panel,
)
from logitline_worker.backends.cpu.program import Holdings, Program, interleaved
from logitline_worker.backends.cpu.rows import PIECE, ROW_BLOCK, ROW_GROUP, ROWS
from logitline_worker.backends.cpu.simd import (
    LANES,
    Pointer,
    Record,
    address_of,
    floats,
    fma,
    inline,
    int32s,
    int64s,
    load,
    record_at,
    splat,
    store,
)
from logitline_worker.backends.cpu.weights import Panels, store_weights
from logitline_worker.backends.fusion import Mixture
from logitline_worker.graph.ops import Activation
from logitline_worker.graph.quantized import Quantized
from logitline_worker.graph.values import Value
from logitline_worker.graph.weight import Mxfp4, Weight

# Copied rows of one expert. Blocks lie end to end on a line of work, each as long as it should take.
_BLOCK = job_type("expert first count work_start work_end")
# What they make of a run's route. `places` is [rows, chosen], and says where a row's copies are.
_PLAN = job_type("experts chosen route route_stride places blocks block_count")
_WORK_OF_READING = 8  # reading a matrix takes about as long as multiplying it by this many rows
_PANELS_AN_ITEM = 2  # on average
_DELTAS_BYTES = DELTAS.itemsize


def plan_experts(job: Record, rows: Record, item: int, scratch: Pointer) -> None:
    """A counting sort, in one item."""
    tally = int32s(address_of(scratch))
    for expert in range(job.experts):
        tally[expert] = 0
    for row in range(rows.count):
        for choice in range(job.chosen):
            tally[int(floats(job.route)[row * job.route_stride + choice])] += 1
    place = blocks = work = 0
    for expert in range(job.experts):
        count, tally[expert] = tally[expert], place
        parts = -(-count // ROW_BLOCK)
        for part in range(parts):
            block = record_at(job.blocks, blocks, _BLOCK)
            block.expert, block.first, block.count = expert, place, (count + part) // parts
            block.work_start, block.work_end = work, work + _WORK_OF_READING + block.count
            place, blocks, work = place + block.count, blocks + 1, block.work_end
    int64s(job.block_count)[0] = blocks
    for row in range(rows.count):
        for choice in range(job.chosen):
            expert = int(floats(job.route)[row * job.route_stride + choice])
            int32s(job.places)[row * job.chosen + choice] = tally[expert]
            tally[expert] += 1


def cut_copies(job: Record, rows: Record, item: int, scratch: Pointer) -> None:
    """The pieces of the copies, in one item. Each table is moved on by the number of its expert."""
    plan, tables, copies = job.plan, int64s(job.tables), record_at(job.copies, 0, ROWS)
    for place in range(rows.count * plan.chosen):
        tables[place] = 0
    for number in range(rows.piece_count):
        piece = record_at(rows.pieces, number, PIECE)
        for choice in range(piece.first * plan.chosen, (piece.first + piece.count) * plan.chosen):
            tables[int32s(plan.places)[choice]] = piece.table
    count = 0
    for number in range(int64s(plan.block_count)[0]):
        block = record_at(plan.blocks, number, _BLOCK)
        place, end, site = block.first, block.first + block.count, job.site + block.expert
        while place < end:
            first, table = place, tables[place]
            while place < min(end, first + ROW_GROUP) and tables[place] == table:
                place += 1
            if (
                table
                and record_at(table, site, DELTAS).vectors
                + record_at(table, site + plan.experts, DELTAS).vectors
            ):
                piece = record_at(job.pieces, count, PIECE)
                piece.first, piece.count, piece.table = (
                    first,
                    place - first,
                    table + block.expert * _DELTAS_BYTES,
                )
                count += 1
    copies.pieces, copies.piece_count, copies.latent_items = job.pieces, count, count * rows.latent_vectors
    copies.latents, copies.latent_vectors = rows.latents, rows.latent_vectors


@inline
def _copy_of(job: Record, row: int, choice: int) -> Pointer:
    return floats(job.copies) + int32s(job.plan.places)[row * job.plan.chosen + choice] * job.copies_stride


def copy_to_experts(job: Record, rows: Record, row: int, scratch: Pointer) -> None:
    x = floats(job.x) + row * job.x_stride
    for choice in range(job.plan.chosen):
        copy = _copy_of(job, row, choice)
        for index in range(0, job.width, LANES):
            store(copy + index, load(x + index))


def mix_experts(job: Record, rows: Record, row: int, scratch: Pointer) -> None:
    plan, out = job.plan, floats(job.x) + row * job.x_stride
    weights = floats(plan.route) + row * plan.route_stride + plan.chosen
    for index in range(0, job.width, LANES):
        total = splat(0.0)
        for choice in range(plan.chosen):
            total = fma(weights[choice], load(_copy_of(job, row, choice) + index), total)
        store(out + index, total)


@inline
def _block_at(plan: Record, work: int) -> int:
    """The number of the block that holds this point of the line."""
    low, high = 0, int64s(plan.block_count)[0] - 1
    while low < high:
        middle = (low + high) // 2
        if record_at(plan.blocks, middle, _BLOCK).work_end <= work:
            low = middle + 1
        else:
            high = middle
    return low


def multiply_experts(job: Record, rows: Record, item: int, scratch: Pointer) -> None:
    """Items are equal stretches of the line of work, so that threads have equal shares however rows are
    routed. That matters: one that takes from another's share prefetches panels that it does not get."""
    plan, panels, sums = job.plan, record_at(job.matmuls, 0, MATMUL).panels, scratch + SUMS
    blocks = int64s(plan.block_count)[0]
    # The line is stretched by `panels`, so that each panel starts at a whole number.
    length, items = record_at(plan.blocks, blocks - 1, _BLOCK).work_end * panels, blocks * job.items_a_block
    start, end = length * item // items, length * (item + 1) // items
    for number in range(_block_at(plan, start // panels), blocks):
        block = record_at(plan.blocks, number, _BLOCK)
        origin, each = block.work_start * panels, block.work_end - block.work_start
        if origin >= end:
            break
        matmul, first, count = record_at(job.matmuls, block.expert, MATMUL), block.first, block.count
        for panel in range(max((start - origin) // each, 0), min((end - origin) // each, panels)):
            prefetch_outputs(matmul, panel, first, count)
            if matmul.weights.bits == MXFP4:
                sum_mxfp4(matmul, panel, first, count, sums, scratch)
            else:
                sum_panel(matmul, panel, first, count, sums, scratch)
            if rows.piece_count:
                add_deltas(record_at(job.copies, 0, ROWS), job.site, panel, first, count, sums, False)
            finish_panel(matmul, panel, first, count, sums)


_COPIES = job_type("width x x_stride copies copies_stride", plan=_PLAN)
_PLAN_EXPERTS = Kernel(plan_experts, _PLAN)
_COPY, _MIX = Kernel(copy_to_experts, _COPIES), Kernel(mix_experts, _COPIES)
_MULTIPLY = Kernel(multiply_experts, job_type("matmuls items_a_block site copies", plan=_PLAN))
_CUT = Kernel(cut_copies, job_type("site tables pieces copies", plan=_PLAN))


def store_experts(holdings: Holdings, weight: Weight, *, gated: bool) -> Sequence[Panels | Strips]:
    """One at a time, so that the copies which packing makes are small."""
    arena = holdings.arena
    if weight in holdings.integral:
        [whole] = weight.quantized() if weight.is_quantized else [weight.read()]
        each = [Quantized(whole.kind, data) for data in whole.data] if isinstance(whole, Quantized) else whole
        return [store_strips([matrix], arena, holdings.kernels.run, gated=gated) for matrix in each]
    stored = weight.stored()

    def ordered(outputs: Tensor) -> Tensor:
        return interleaved(outputs) if gated else outputs

    if isinstance(stored, Mxfp4):
        pairs = zip(stored.codes, stored.scales, strict=True)
        return [store_mxfp4(Mxfp4(ordered(codes), ordered(scales)), arena) for codes, scales in pairs]
    matrices = stored.dense() if isinstance(stored, Quantized) else stored
    return [store_weights(ordered(matrix), arena, holdings.kernels.pack) for matrix in matrices]


def _biases(weight: Weight, bias: Weight | None, *, gated: bool) -> list[Tensor]:
    if bias is None:
        return [padded_bias(torch.zeros(weight.shape[1]), gated=gated)] * weight.shape[0]
    return list(torch.stack([padded_bias(each, gated=gated) for each in bias.read()]))


def _matmuls(
    program: Program, weight: Weight, bias: Weight | None, gate: Activation | None, x: Tensor, out: Tensor
) -> NDArray[Any]:
    """A MATMUL record for each expert."""
    holdings, gated = program.holdings, gate is not None
    matrices = holdings.once((weight, gated), partial(store_experts, holdings, weight, gated=gated))
    biases = holdings.once((weight, bias, gated), partial(_biases, weight, bias, gated=gated))
    rest = {"site": -1, "onto": None, "out": out}
    pairs = zip(matrix_fields(program, matrices, x), biases, strict=True)
    return np.concatenate(
        [pack(MATMUL, **own, **finish_fields(bias, gate, gated), **rest) for own, bias in pairs]
    )


def _record_cut(program: Program, op: Mixture, plan: dict[str, Any]) -> NDArray[Any]:
    """Returns the ROWS record of the copies, which has only what adapters need."""
    copies, most = np.zeros(1, ROWS), program.capacity * plan["chosen"]
    if op.layers:
        program.rows.copies = max(program.rows.copies, plan["chosen"])
        room = {"tables": allocate((most,), np.int64), "pieces": allocate((most,), PIECE)}
        program.add_for_adapters(
            _CUT, program.rows.record, np.ones(1, np.int64), plan=plan, site=op.site, copies=copies, **room
        )
    return copies


def _record(program: Program, op: Mixture, out: Value) -> None:
    experts, chosen = op.up.shape[0], op.route.width // 2
    program.holdings.team.reserve_scratch(max(SCRATCH_FLOATS, experts))
    # Layers must not share this count: a thread that has fallen behind reads it after its task has ended.
    block_count = np.zeros(1, np.int64)
    plan = {
        "experts": experts,
        "chosen": chosen,
        "route": program[op.route],
        "places": allocate((program.capacity, chosen), np.int32),
        "blocks": allocate((experts + program.capacity * chosen // ROW_BLOCK,), _BLOCK),
        "block_count": block_count,
    }
    copies = program.room("copies for experts", op.x.width, chosen)
    gates = program.room("gates of experts", op.down.shape[2], chosen)
    own_gates = program.room("a rank's gates", op.up.shape[1] // 2, chosen) if op.gates else gates
    program.add(_PLAN_EXPERTS, np.ones(1, np.int64), 1, **plan)
    program.add(_COPY, "count", 1, plan=plan, width=op.x.width, x=program[op.x], copies=copies)
    copied_rows = _record_cut(program, op, plan)
    for weight, bias, gate, x, result, site in (
        (op.up, op.up_bias, op.activation, copies, own_gates, op.site),
        (op.down, op.down_bias, None, gates, copies, op.site + experts),
    ):
        matmuls = _matmuls(program, weight, bias, gate, x, result)
        if op.layers:
            record_latents(program, copied_rows, site, x)
        items = -(-int(matmuls["panels"][0]) // _PANELS_AN_ITEM)
        program.add(
            _MULTIPLY,
            block_count,
            items,
            plan=plan,
            matmuls=matmuls,
            items_a_block=items,
            site=site,
            copies=copied_rows,
        )
        if gate and op.gates:
            program.add_columns(op.gates, own_gates, gates)
    program.add(_MIX, "count", 1, plan=plan, width=out.width, x=program[out], copies=copies)


KERNELS = [_PLAN_EXPERTS, _CUT, _COPY, _MULTIPLY, _MIX]
RECORDERS = {Mixture: _record}
