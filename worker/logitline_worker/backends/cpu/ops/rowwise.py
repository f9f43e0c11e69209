"""Kernels that treat each row by itself: embedding, norms and the stash. An item is a group of rows."""

import math
from typing import Any

import torch

from logitline_worker.backends.cpu.integers.strips import Strips
from logitline_worker.backends.cpu.integers.sums import LOOK_UP_STRIPS, entry_of
from logitline_worker.backends.cpu.kernel import Kernel, job_type
from logitline_worker.backends.cpu.program import Holdings, Program
from logitline_worker.backends.cpu.rows import page_of, rows_of_group
from logitline_worker.backends.cpu.simd import (
    LANES,
    Pointer,
    Record,
    float32,
    float64,
    floats,
    fma,
    int32s,
    lane_sum,
    load,
    routine,
    splat,
    store,
)
from logitline_worker.backends.cpu.tile import PANEL
from logitline_worker.backends.cpu.weights import WEIGHTS, first_escape, widen
from logitline_worker.backends.fusion import Lookup
from logitline_worker.graph.ops import Norm
from logitline_worker.graph.state import PAGE_SIZE
from logitline_worker.graph.values import Value

NORM = job_type("weight bias width", "epsilon")
_EMBED_CHUNK = 64


@routine
def normalize(norm: Record, x: Pointer, out: Pointer) -> None:
    """Sums run over 16 lanes in order, and the lanes are then folded in halves."""
    mean = float32(0)
    if norm.bias:
        total = splat(0.0)
        for index in range(0, norm.width, LANES):
            total = total + load(x + index)
        mean = lane_sum(total) / float32(norm.width)
    squares = splat(0.0)
    for index in range(0, norm.width, LANES):
        centred = load(x + index) - mean
        squares = fma(centred, centred, squares)
    scale = 1 / math.sqrt(float64(lane_sum(squares)) / norm.width + norm.epsilon)
    for index in range(0, norm.width, LANES):
        value = (load(x + index) - mean) * scale * load(floats(norm.weight) + index)
        store(out + index, value + load(floats(norm.bias) + index) if norm.bias else value)


def norm_rows(job: Record, rows: Record, item: int, scratch: Pointer) -> None:
    for row in rows_of_group(rows, item):
        x, out = floats(job.x) + row * job.x_stride, floats(job.out) + row * job.out_stride
        for start in range(0, job.width, job.norm.width):
            normalize(job.norm, x + start, out + start)


def embed(job: Record, rows: Record, item: int, scratch: Pointer) -> None:
    """The table is stored like any matrix, so that a tied output head needs no second copy."""
    table = job.table
    for row in rows_of_group(rows, item):
        panel, column = divmod(entry_of(job, rows, row), PANEL)
        escape = first_escape(table, panel)
        for start in range(0, table.inputs, _EMBED_CHUNK):
            count = min(_EMBED_CHUNK, table.inputs - start)
            values, escape = widen(table, panel, start, count, escape, scratch)
            out = floats(job.out) + row * job.out_stride + start
            onto = floats(job.onto) + row * job.onto_stride + start
            for index in range(count):
                value = values[index * PANEL + column]
                out[index] = onto[index] + value if job.onto else value


def stash(job: Record, rows: Record, item: int, scratch: Pointer) -> None:
    for row in rows_of_group(rows, item):
        position = int32s(rows.positions)[row]
        place = (
            page_of(rows, rows.tables, row, position) * job.stash_stride + position % PAGE_SIZE * job.width
        )
        live, kept = floats(job.x) + row * job.x_stride, floats(job.stash) + place
        source, target = (kept, live) if job.restore else (live, kept)
        for index in range(0, job.width, LANES):
            store(target + index, load(source + index))


_NORM_ROWS = Kernel(norm_rows, job_type("width x x_stride out out_stride", norm=NORM))
_EMBED = Kernel(embed, job_type("by_position first last onto onto_stride out out_stride", table=WEIGHTS))
_STASH = Kernel(stash, job_type("restore x x_stride width stash stash_stride"))


def norm_fields(holdings: Holdings, op: Norm | None) -> dict[str, Any]:
    if op is None:
        return {"weight": None, "bias": None, "width": 0, "epsilon": 0}
    weight = torch.ones(op.size) if op.weight is None else holdings.constant(op.weight)
    return {"weight": weight, "bias": holdings.constant(op.bias), "width": op.size, "epsilon": op.epsilon}


def _record_norm(program: Program, op: Norm, out: Value) -> None:
    norm = norm_fields(program.holdings, op)
    program.add(_NORM_ROWS, "groups", 1, norm=norm, width=out.width, x=program[op.x], out=program[out])


def _record_lookup(program: Program, op: Lookup, out: Value) -> None:
    table = program.holdings.panels(op.table)
    fields = {"by_position": op.by == "position", "onto": program[op.onto], "out": program[out]}
    fields |= {"first": op.first, "last": op.table.shape[0] - 1}
    if isinstance(table, Strips):
        shape = {"block": table.tiled.block, "width": out.width}
        program.add(LOOK_UP_STRIPS, "groups", 1, strips=table.table, **shape, **fields)
    else:
        program.add(_EMBED, "groups", 1, table=table.fields, **fields)


def record_stash(program: Program, values: list[Value], *, restore: bool) -> None:
    for place, value in enumerate(values):
        kept = program.holdings.cache[place]
        width = kept.shape[1] // PAGE_SIZE
        program.add(_STASH, "groups", 1, restore=restore, x=program[value], width=width, stash=kept)


KERNELS = [_NORM_ROWS, _EMBED, _STASH]
RECORDERS = {Norm: _record_norm, Lookup: _record_lookup}
