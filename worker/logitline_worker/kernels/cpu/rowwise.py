"""Kernels that treat each row by itself: embedding, norms and the stash. An item is a group of rows."""

import math

import numpy as np

from logitline_worker.kernels.cpu.rows import page_of, rows_of_group
from logitline_worker.kernels.cpu.simd import (
    LANES,
    Pointer,
    Record,
    float32,
    float64,
    floats,
    fma,
    int32s,
    int64,
    lane_sum,
    load,
    routine,
    splat,
    store,
)
from logitline_worker.kernels.cpu.tile import PANEL
from logitline_worker.kernels.cpu.weights import WEIGHTS, first_escape, widen
from logitline_worker.scheduling.pages import PAGE_SIZE

NORM = np.dtype([("weight", "i8"), ("bias", "i8"), ("width", "i8"), ("epsilon", "f8")])
NORM_ROWS = np.dtype([("norm", NORM)] + [(name, "i8") for name in ("x", "x_stride", "out", "out_stride")])
EMBED = np.dtype([("table", WEIGHTS)] + [(name, "i8") for name in ("by_position", "out", "out_stride")])
STASH = np.dtype(
    [(name, "i8") for name in ("restore", "x", "x_stride", "width", "stash", "page_stride", "stash_stride")]
)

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
        normalize(job.norm, floats(job.x) + row * job.x_stride, floats(job.out) + row * job.out_stride)


def embed(job: Record, rows: Record, item: int, scratch: Pointer) -> None:
    """The table is stored like any matrix, so that a tied output head needs no second copy."""
    table = job.table
    for row in rows_of_group(rows, item):
        entry = int64(int32s(rows.positions if job.by_position else rows.tokens)[row])
        panel, column = divmod(entry, PANEL)
        escape = first_escape(table, panel)
        for start in range(0, table.inputs, _EMBED_CHUNK):
            count = min(_EMBED_CHUNK, table.inputs - start)
            values, escape = widen(table, panel, start, count, escape, scratch)
            out = floats(job.out) + row * job.out_stride + start
            for index in range(count):
                value = values[index * PANEL + column]
                out[index] = out[index] + value if job.by_position else value


def stash(job: Record, rows: Record, item: int, scratch: Pointer) -> None:
    for row in rows_of_group(rows, item):
        position = int32s(rows.positions)[row]
        place = page_of(rows, row, position) * job.page_stride + position % PAGE_SIZE * job.stash_stride
        live, kept = floats(job.x) + row * job.x_stride, floats(job.stash) + place
        source, target = (kept, live) if job.restore else (live, kept)
        for index in range(0, job.width, LANES):
            store(target + index, load(source + index))
