"""Paged causal attention, the same kernel for prefill and decode.

A score is one chain of FMAs over the head's dimensions. Positions are taken in blocks of 128 that
start at multiples of 128. After each block's maximum, what a query has gathered so far is rescaled;
its weights are summed in lane `position % 16`, and each output dimension is one chain over the
positions in order. Positions that a query may not see are skipped, never multiplied by zero.

An item is one KV head for a tile of consecutive rows: all the query heads that share it.
"""

import numpy as np

from logitline_worker.backends.cpu.activations import softcap
from logitline_worker.backends.cpu.kernel import Kernel, job_type
from logitline_worker.backends.cpu.maths import exp
from logitline_worker.backends.cpu.ops.rowwise import NORM, normalize
from logitline_worker.backends.cpu.rows import page_of, rows_of_group
from logitline_worker.backends.cpu.simd import (
    LANES,
    Pointer,
    Record,
    boolean,
    floats,
    inline,
    int32s,
    int64,
    lane_max,
    lane_numbers,
    lane_sum,
    load,
    routine,
    splat,
    store,
    where,
)
from logitline_worker.backends.cpu.tile import PANEL, multiply
from logitline_worker.graph.state import PAGE_SIZE

_HEADS = job_type(
    # `cache` is this layer's part of the first page, and `page_floats` one head's keys, or values, in it.
    "heads kv_heads head_size window rotary pairs cache cache_stride page_floats windowed sinks "
    "x x_stride values values_stride out out_stride",
    "scale softcap",
    norm=NORM,
)

_BLOCK = 128
_SCORE_STRIDE = _BLOCK + LANES
TILE_QUERIES = 48
_KEYS, _VALUES = 0, 1


def scratch_floats(queries: int, head_size: int) -> int:
    return queries * (2 * (head_size + PANEL) + _SCORE_STRIDE + 2 * LANES)


@routine
def _prepare_head(job: Record, source: Pointer, position: int, scale: float, out: Pointer) -> None:
    """A query or key head: normed, rotated and scaled."""
    if job.norm.weight:
        normalize(job.norm, source, out)
    else:
        for index in range(0, job.head_size, LANES):
            store(out + index, load(source + index))
    if job.rotary:
        half = job.pairs
        angles = floats(job.rotary) + position * 2 * half
        for index in range(half):
            first, second, cosine, sine = out[index], out[half + index], angles[index], angles[half + index]
            out[index] = first * cosine - second * sine
            out[half + index] = second * cosine + first * sine
    for index in range(0, job.head_size, LANES):
        store(out + index, load(out + index) * scale)


@inline
def _page(job: Record, rows: Record, row: int, head: int, position: int, part: int) -> int:
    """The address of the keys or values of the page that holds `position`."""
    page = page_of(rows, rows.window_tables if job.windowed else rows.tables, row, position)
    place: int = job.cache + 4 * (page * job.cache_stride + (2 * head + part) * job.page_floats)
    return place


def store_kv(job: Record, rows: Record, item: int, scratch: Pointer) -> None:
    group, head = divmod(item, job.kv_heads)
    for row in rows_of_group(rows, group):
        position = int64(int32s(rows.positions)[row])
        offset = position % PAGE_SIZE
        key = floats(job.x) + row * job.x_stride + head * job.head_size
        _prepare_head(job, key, position, 1.0, scratch)
        keys = floats(_page(job, rows, row, head, position, _KEYS))
        for index in range(job.head_size):
            keys[index * PAGE_SIZE + offset] = scratch[index]
        value = floats(job.values) + row * job.values_stride + head * job.head_size
        values = keys + job.page_floats + offset * PANEL
        for index in range(0, job.head_size, LANES):
            store(values + index // PANEL * PANEL * PAGE_SIZE + index % PANEL, load(value + index))


@inline
def _visible(job: Record, position: int, block: int) -> tuple[int, int]:
    """The part of a block that a query at `position` sees. It is empty if the end is not past the start."""
    earliest = position + 1 - job.window if job.window else 0
    return max(earliest, block), min(position + 1, block + _BLOCK)


@inline
def _weigh(scores: Pointer, start: int, end: int, state: Pointer, gathered: Pointer, width: int) -> None:
    """Turn one query's scores into weights. `state` is its 16 sums of weights, then its maximum."""
    first = start - start % LANES
    if start % LANES or end % LANES:
        for edge in (first, end - 1 - (end - 1) % LANES):
            numbers = lane_numbers(edge)
            store(scores + edge, where((numbers >= start) & (numbers < end), load(scores + edge), -np.inf))
    highest = splat(state[LANES])
    for index in range(first, end, LANES):
        score = load(scores + index)
        highest = where(score > highest, score, highest)
    top = lane_max(highest)
    sums = load(state)
    if top > state[LANES]:
        factor = exp(splat(state[LANES] - top))
        sums = sums * factor
        for index in range(0, width, LANES):
            store(gathered + index, load(gathered + index) * factor)
        state[LANES] = top
    for index in range(first, end, LANES):
        weight = exp(load(scores + index) - top)
        store(scores + index, weight)
        sums = sums + weight
    store(state, sums)


@inline
def _first_keys_after(job: Record, rows: Record, row: int, head: int) -> int:
    """Those of the next row, which is the next item's wherever a tile is one generating row."""
    following = (row + 1) % rows.count
    earliest = _visible(job, int32s(rows.positions)[following], 0)[0]
    return _page(job, rows, following, head, earliest, _KEYS)


@routine
def _gather(
    job: Record,
    rows: Record,
    row: int,
    head: int,
    queries: int,
    weights: Pointer,
    start: int,
    end: int,
    out: Pointer,
) -> None:
    """out[queries] += weights[queries, start:end] @ values[start:end]"""
    width = job.page_floats // PAGE_SIZE
    last = int32s(rows.positions)[row]
    while start < end:
        offset = start % PAGE_SIZE
        depth = min(PAGE_SIZE - offset, end - start)
        values = floats(_page(job, rows, row, head, start, _VALUES)) + offset * PANEL
        # The next page's values, or after a block's last page the keys that open the next block.
        following = start - offset + PAGE_SIZE
        if following <= last:
            ahead = _page(job, rows, row, head, following, _VALUES if following % _BLOCK else _KEYS)
        else:
            ahead = _first_keys_after(job, rows, row, head)
        for column in range(0, width, PANEL):
            panel = column * PAGE_SIZE
            multiply(
                queries,
                weights + start,
                _SCORE_STRIDE,
                values + panel,
                depth,
                out + column,
                width,
                boolean(False),
                ahead + 4 * panel,
                4 * PANEL * depth,
            )
        start += depth


def attend(job: Record, rows: Record, item: int, scratch: Pointer) -> None:
    head, tile = divmod(item, rows.tiles)
    row = int64(int32s(rows.tile_starts)[tile])
    count = int32s(rows.tile_starts)[tile + 1] - row
    position = int64(int32s(rows.positions)[row])
    last = position + count - 1
    group = job.heads // job.kv_heads
    queries, width = count * group, job.page_floats // PAGE_SIZE
    gathered = scratch + queries * width
    scores = gathered + queries * width
    states = scores + queries * _SCORE_STRIDE

    for query in range(queries):
        step, member = divmod(query, group)
        source = floats(job.x) + (row + step) * job.x_stride + (head * group + member) * job.head_size
        _prepare_head(job, source, position + step, job.scale, scratch + query * width)
        for index in range(0, width, LANES):
            store(gathered + query * width + index, splat(0.0))
        store(states + query * 2 * LANES, splat(0.0))
        states[query * 2 * LANES + LANES] = -np.inf
        if job.sinks:  # a score that comes before all others, and weighs 1 while it is the maximum
            states[query * 2 * LANES] = 1.0
            states[query * 2 * LANES + LANES] = floats(job.sinks)[head * group + member]

    earliest = _visible(job, position, 0)[0]
    for block in range(earliest - earliest % _BLOCK, last + 1, _BLOCK):
        by_position = scores + -block
        first_start, first_end = _visible(job, position, block)
        last_start, last_end = _visible(job, last, block)
        for start in range(first_start - first_start % PAGE_SIZE, last_end, PAGE_SIZE):
            keys = floats(_page(job, rows, row, head, start, _KEYS))
            if start + PAGE_SIZE < last_end:
                ahead = _page(job, rows, row, head, start + PAGE_SIZE, _KEYS)
            else:
                ahead = _page(job, rows, row, head, first_start, _VALUES)
            out = by_position + start
            size = 4 * job.page_floats
            multiply(
                queries, scratch, width, keys, job.head_size, out, _SCORE_STRIDE, boolean(True), ahead, size
            )

        # What all rows see is gathered together, between what each sees before and after it.
        shared_start, shared_end = last_start, max(first_end, last_start)
        for step in range(count):
            start, end = _visible(job, position + step, block)
            if start >= end:
                continue
            for query in range(step * group, (step + 1) * group):
                own = by_position + query * _SCORE_STRIDE
                if job.softcap:
                    for index in range(start - start % LANES, end, LANES):
                        store(own + index, softcap(load(own + index), job.softcap))
                _weigh(own, start, end, states + query * 2 * LANES, gathered + query * width, width)
            if start < shared_start:
                weights, out = by_position + step * group * _SCORE_STRIDE, gathered + step * group * width
                _gather(job, rows, row, head, group, weights, start, min(end, shared_start), out)
        _gather(job, rows, row, head, queries, by_position, shared_start, shared_end, gathered)
        if shared_end == last_end:
            continue
        for step in range(count):
            weights, out = by_position + step * group * _SCORE_STRIDE, gathered + step * group * width
            end = _visible(job, position + step, block)[1]
            _gather(job, rows, row, head, group, weights, shared_end, end, out)

    for query in range(queries):
        step, member = divmod(query, group)
        out = floats(job.out) + (row + step) * job.out_stride + (head * group + member) * job.head_size
        total = lane_sum(load(states + query * 2 * LANES))
        for index in range(0, job.head_size, LANES):
            store(out + index, load(gathered + query * width + index) / total)


KERNELS = STORE_KV, ATTEND = Kernel(store_kv, _HEADS), Kernel(attend, _HEADS)
