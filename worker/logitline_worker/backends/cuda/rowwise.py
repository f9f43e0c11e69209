"""Kernels that treat each row by itself: embedding, norms and the stash.

A program takes ROWS rows whole. A row's sum is one tree, fixed by WIDTH and the same for each row.
"""

import triton
import triton.language as tl

from logitline_worker.backends.cuda.rows import ROW_COUNT, SLOT, field


@triton.jit
def own_tile(
    count: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows [ROWS, 1] of `count`, the columns [1, COLUMNS], and where both exist."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < count) & (column < WIDTH)


@triton.jit
def inverse_rms(x: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + epsilon)


@triton.jit
def embed(
    rows: tl.tensor,
    table: tl.tensor,
    first: tl.tensor,
    entries: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    onto: tl.tensor,
    onto_stride: tl.tensor,
    FIELD: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, live = own_tile(tl.load(rows + ROW_COUNT), WIDTH, ROWS, COLUMNS)
    entry = tl.minimum(tl.maximum(field(rows, row, FIELD) - first, 0), entries - 1)
    values = tl.load(table + entry * WIDTH + column, mask=live).to(tl.float32)
    if onto is not None:
        values += tl.load(onto + row * onto_stride + column, mask=live)
    tl.store(out + row * out_stride + column, values, mask=live)


@triton.jit
def normalize(
    rows: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    GROUPS: tl.constexpr,  # in a row, each WIDTH wide
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    index, column, live = own_tile(tl.load(rows + ROW_COUNT) * GROUPS, WIDTH, ROWS, COLUMNS)
    row, start = index // GROUPS, index % GROUPS * WIDTH
    values = tl.load(x + row * x_stride + start + column, mask=live, other=0).to(tl.float32)
    if bias is not None:
        values = tl.where(live, values - tl.sum(values, 1, keep_dims=True) / WIDTH, 0)
    values = values * inverse_rms(values, epsilon, WIDTH) * tl.load(weight + column, mask=column < WIDTH)
    if bias is not None:
        values += tl.load(bias + column, mask=column < WIDTH)
    tl.store(out + row * out_stride + start + column, values, mask=live)


@triton.jit
def stash(
    rows: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    kept: tl.tensor,
    RESTORE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, live = own_tile(tl.load(rows + ROW_COUNT), WIDTH, ROWS, COLUMNS)
    in_rows, in_cache = x + row * x_stride + column, kept + field(rows, row, SLOT) * WIDTH + column
    if RESTORE:
        tl.store(in_rows, tl.load(in_cache, mask=live), mask=live)
    else:
        tl.store(in_cache, tl.load(in_rows, mask=live), mask=live)
