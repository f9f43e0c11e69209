"""Norm and rotate heads before attention. A row of a tile is one head of one position, WIDTH wide."""

import triton
import triton.language as tl

from logitline_worker.backends.cuda.rows import POSITION, ROW_COUNT, field
from logitline_worker.backends.cuda.rowwise import inverse_rms, own_tile
from logitline_worker.graph.state import PAGE_SIZE

_PAGE = tl.constexpr(PAGE_SIZE)


@triton.jit
def cache_offset(
    page: tl.tensor, head: tl.tensor, position: tl.tensor, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """In one layer's keys or values, which may hold more than 2^31 numbers."""
    return ((page.to(tl.int64) * KV_HEADS + head) * _PAGE + position % _PAGE) * WIDTH


@triton.jit
def _prepared(
    heads: tl.tensor,
    column: tl.tensor,
    live: tl.tensor,
    position: tl.tensor,
    rotary: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.tensor,
    PAIRS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    x = tl.load(heads + column, mask=live, other=0).to(tl.float32)
    if norm is not None:
        scale = inverse_rms(x, epsilon, WIDTH)
        x = x * scale * tl.load(norm + column, mask=column < WIDTH, other=0)
    if rotary is not None:
        across = (column + PAIRS) % (2 * PAIRS)
        partner = tl.load(heads + across, mask=live, other=0).to(tl.float32)
        if norm is not None:
            partner = partner * scale * tl.load(norm + across)
        angles = rotary + position * (2 * PAIRS) + column % PAIRS
        turned = x * tl.load(angles) + tl.where(column < PAIRS, -partner, partner) * tl.load(angles + PAIRS)
        x = tl.where(column < 2 * PAIRS, turned, x)
    return x


@triton.jit
def change_heads(
    rows: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    rotary: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    index, column, live = own_tile(tl.load(rows + ROW_COUNT) * HEADS, WIDTH, ROWS, COLUMNS)
    row, start = index // HEADS, index % HEADS * WIDTH
    heads = x + row * x_stride + start
    changed = _prepared(heads, column, live, field(rows, row, POSITION), rotary, norm, epsilon, PAIRS, WIDTH)
    tl.store(out + row * out_stride + start + column, changed, mask=live)


@triton.jit
def store_kv(
    rows: tl.tensor,
    new_keys: tl.tensor,
    new_keys_stride: tl.tensor,
    new_values: tl.tensor,
    new_values_stride: tl.tensor,
    rotary: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    SLOTS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    index, column, live = own_tile(tl.load(rows + ROW_COUNT) * KV_HEADS, WIDTH, ROWS, COLUMNS)
    row, head = index // KV_HEADS, index % KV_HEADS
    heads = new_keys + row * new_keys_stride + head * WIDTH
    key = _prepared(heads, column, live, field(rows, row, POSITION), rotary, norm, epsilon, PAIRS, WIDTH)
    key = key.to(keys.dtype.element_ty).to(tl.float32)
    value = tl.load(new_values + row * new_values_stride + head * WIDTH + column, mask=live, other=0)
    value = value.to(values.dtype.element_ty).to(tl.float32)
    # A dot multiplies a masked position's value by 0, so an overflow there would reach earlier rows.
    # It is kept as a NaN in the key instead, which reaches exactly the rows that attend to it.
    finite = (tl.abs(key) < float("inf")) & (tl.abs(value) < float("inf"))
    slot = field(rows, row, SLOTS)
    offset = cache_offset(slot // _PAGE, head, slot, KV_HEADS, WIDTH) + column
    tl.store(keys + offset, tl.where(finite, key, float("nan")), mask=live)
    tl.store(values + offset, tl.where(finite, value, 0), mask=live)
