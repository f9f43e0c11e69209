"""Causal attention over the paged cache, the same for a prompt's rows and a generated one.

Positions are dealt to SPLITS sums in stripes of 256, by absolute position, so that one long sequence
can use many multiprocessors. Each sum is an online softmax over its blocks of KEYS positions, in
order; a block that a row cannot see leaves its sum as it was. `merge` then adds a row's sums.
"""

import math

import triton
import triton.language as tl

from logitline_worker.backends.cuda.activations import bounded
from logitline_worker.backends.cuda.heads import cache_offset
from logitline_worker.backends.cuda.rows import (
    LAST_POSITION,
    POSITION,
    ROW_COUNT,
    TILE_COUNT,
    TILE_ROWS,
    TILE_START,
    field,
)
from logitline_worker.backends.cuda.rowwise import own_tile
from logitline_worker.graph.state import PAGE_SIZE

LOG2_E = tl.constexpr(math.log2(math.e))  # scores are multiplied by it, for exp2
SPLITS = tl.constexpr(8)
_STRIPE = tl.constexpr(256)
_PAGE = tl.constexpr(PAGE_SIZE)
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that the difference of two is no NaN


@triton.jit
def _is_seen(split: tl.tensor, first: tl.tensor, last: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """Whether the positions from `first` to `last` see any that are dealt to `split`."""
    oldest = tl.maximum(first - WINDOW + 1, 0) // _STRIPE if WINDOW else 0
    return (split - oldest) & (SPLITS - 1) <= last // _STRIPE - oldest


@triton.jit
def _own_blocks(blocks: tl.tensor, split: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """How many of a sequence's first `blocks` are dealt to `split`, RUN at a time."""
    return blocks // (RUN * SPLITS) * RUN + tl.minimum(
        tl.maximum(blocks % (RUN * SPLITS) - split * RUN, 0), RUN
    )


@triton.jit
def _positions(block: tl.tensor, split: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    own = block * KEYS + tl.arange(0, KEYS)
    return (own // _STRIPE * SPLITS + split) * _STRIPE + own % _STRIPE


@triton.jit
def _pages(table: tl.tensor, positions: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.load(table + positions // _PAGE, mask=positions < end, other=0)


@triton.jit(do_not_specialize=["fewest", "most"])
def attend(
    rows: tl.tensor,
    queries: tl.tensor,  # [row, head, WIDTH]
    keys: tl.tensor,
    values: tl.tensor,
    sums: tl.tensor,  # [row, head, split, WIDTH]
    scales: tl.tensor,  # [row, head, split, 2]: the highest score, and the total weight relative to it
    scale: tl.tensor,
    fewest: tl.tensor,
    most: tl.tensor,
    PAGES: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Over the run's tiles that have from `fewest` to `most` rows, in pieces of as many as QUERIES holds."""
    RUN: tl.constexpr = _STRIPE // KEYS
    ROWS: tl.constexpr = QUERIES // GROUP
    lane, column = tl.arange(0, QUERIES), tl.arange(0, COLUMNS)[None, :]
    splits = tl.minimum(tl.load(rows + LAST_POSITION).to(tl.int32) // _STRIPE + 1, SPLITS)
    tiles = tl.load(rows + TILE_COUNT).to(tl.int32)
    items = (most + ROWS - 1) // ROWS * tiles * KV_HEADS * splits
    for item in range(tl.program_id(0), items, tl.num_programs(0)):
        split, head, piece = item % splits, item // splits % KV_HEADS, item // splits // KV_HEADS
        tile, done = piece % tiles, piece // tiles * ROWS
        size = field(rows, tile, TILE_ROWS).to(tl.int32)
        start, count = field(rows, tile, TILE_START) + done, tl.minimum(size - done, ROWS)
        first = field(rows, start, POSITION).to(tl.int32)
        end = first + count
        if (fewest <= size) & (size <= most) & (count > 0) & _is_seen(split, first, end - 1, WINDOW):
            table = field(rows, tile, PAGES).to(tl.pointer_type(tl.int32))
            live, position = lane // GROUP < count, (first + lane // GROUP)[:, None]
            index = ((start + lane // GROUP) * KV_HEADS + head) * GROUP + lane % GROUP
            inside = live[:, None] & (column < WIDTH)
            query = tl.load(queries + index[:, None] * WIDTH + column, mask=inside, other=0)

            peak = tl.full((QUERIES,), _NO_PEAK, tl.float32)
            weight = tl.full((QUERIES,), 0, tl.float32)
            total = tl.full((QUERIES, COLUMNS), 0, tl.float32)
            skipped = 0
            if WINDOW:
                skipped = _own_blocks(tl.maximum(first - WINDOW + 1, 0) // KEYS, split, RUN)
            # Looked up a block ahead, or the compiler could not load the next keys while it works on these.
            pages = _pages(table, _positions(skipped, split, KEYS), end)
            for block in range(skipped, _own_blocks((end + KEYS - 1) // KEYS, split, RUN)):
                seen = _positions(block, split, KEYS)
                offset = cache_offset(pages, head, seen, KV_HEADS, WIDTH)[:, None] + column
                pages = _pages(table, _positions(block + 1, split, KEYS), end)
                # What lies past the end or behind the window is never loaded: its page may hold anything.
                stored = (seen < end)[:, None] & (column < WIDTH)
                if WINDOW:
                    stored &= (seen > first - WINDOW)[:, None]
                key = tl.load(keys + offset, mask=stored, other=0)
                value = tl.load(values + offset, mask=stored, other=0)

                visible = seen[None, :] <= position
                if WINDOW:
                    visible &= seen[None, :] > position - WINDOW
                scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
                if SOFTCAP > 0:
                    scores = bounded(scores, SOFTCAP)
                scores = tl.where(visible, scores, float("-inf"))
                higher = tl.maximum(peak, tl.max(scores, 1))
                shares, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
                weight = weight * fade + tl.sum(shares, 1)
                total = tl.dot(shares.to(value.dtype), value, total * fade[:, None], input_precision="ieee")
                peak = higher

            part = index * SPLITS + split
            tl.store(sums + part[:, None] * WIDTH + column, total, mask=inside)
            tl.store(scales + part * 2, peak, mask=live)
            tl.store(scales + part * 2 + 1, weight, mask=live)


@triton.jit
def merge(
    rows: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Over the splits of which the row itself sees any, whatever else its tile held."""
    count = tl.load(rows + ROW_COUNT) * HEADS
    index, column, live = own_tile(count, WIDTH, ROWS, COLUMNS)
    row, split = index // HEADS, tl.arange(0, SPLITS)[None, :]
    position = field(rows, row, POSITION)
    part, seen = index * SPLITS + split, (index < count) & _is_seen(split, position, position, WINDOW)
    peaks = tl.load(scales + part * 2, mask=seen, other=_NO_PEAK)
    top = tl.max(peaks, 1, keep_dims=True)
    if sinks is not None:
        sink = tl.load(sinks + index % HEADS) * LOG2_E
        top = tl.maximum(top, sink)
    fades = tl.exp2(peaks - top)
    weight = tl.sum(fades * tl.load(scales + part * 2 + 1, mask=seen, other=0), 1, keep_dims=True)
    if sinks is not None:
        weight += tl.exp2(sink - top)
    places = sums + part[:, :, None] * WIDTH + column[:, None, :]
    totals = tl.load(places, mask=seen[:, :, None] & live[:, None, :], other=0)
    result = tl.sum(totals * fades[:, :, None], 1) / weight
    tl.store(out + row * out_stride + index % HEADS * WIDTH + column, result, mask=live)
