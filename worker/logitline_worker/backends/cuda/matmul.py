"""out[row, output] = x[row, :] . weight[output, :], on the tensor cores for a 16-bit x.

Each output is one float32 accumulator that starts from 0, or from an adapter's delta, and takes the inputs in
order. The sum is never split, so the shape of a tile decides only who computes an output.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitline_worker.backends.cuda.activations import activate, gate
from logitline_worker.backends.cuda.launch import Launch, strided
from logitline_worker.backends.cuda.rows import ADAPTER, ROW_COUNT, field
from logitline_worker.backends.cuda.tiles import Rule, Tile, matmul_rules
from logitline_worker.graph.ops import Activation


class CudaMatrix(NamedTuple):
    weight: Tensor  # [outputs, inputs] or [expert, outputs, inputs], contiguous
    bias: Tensor | None = None
    activation: Activation | None = None
    gated: bool = False


class Copies(NamedTuple):
    """A row has a copy for each of its experts, numbered row * chosen + choice. They take the rows' place."""

    route: Tensor
    order: Tensor  # the copies, by expert
    counts: Tensor  # of each expert's, with zeros up to a power of two
    sharing: int  # how many read one row of x: all of a row's, or 1 if x is by copy too

    @property
    def chosen(self) -> int:
        return self.route.shape[1] // 2


@triton.jit
def _expert_tile(
    counts: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's expert, its first place in the order, and where that expert's places end."""
    number = tl.arange(0, EXPERTS)
    sizes = tl.load(counts + number)
    tiles = (sizes + ROWS - 1) // ROWS
    before = tl.cumsum(tiles) <= tl.program_id(0)
    expert = tl.sum(before.to(tl.int32))
    first = tl.sum(tl.where(before, sizes - tiles * ROWS, 0)) + tl.program_id(0) * ROWS
    return expert.to(tl.int64), first, tl.sum(tl.where(number <= expert, sizes, 0))


# `inputs` is no constant: a loop known to run once would let the compiler start the sum from the bias.
@triton.jit
def _matmul(
    rows: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    onto: tl.tensor,
    onto_stride: tl.tensor,
    deltas: tl.tensor,
    deltas_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    SHARING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    if order is None:
        expert, first, end = 0, tl.program_id(0) * ROWS, tl.load(rows + ROW_COUNT)
    else:
        expert, first, end = _expert_tile(counts, EXPERTS, ROWS)
    if first >= end:
        return
    row = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    exists = row < end
    if order is not None:
        row = tl.load(order + row, mask=exists, other=0).to(tl.int64)
    # With two parts, a gate's column lies beside its up projection's. Columns past the end wrap around.
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    source = ((expert * PARTS + column % PARTS) * outputs + column // PARTS % outputs).to(tl.int64)
    depth = tl.arange(0, DEPTH)
    lefts, rights = x + row // SHARING * x_stride + depth[None, :], weight + source * inputs + depth[:, None]
    if deltas is None:
        total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    else:
        adapted = exists & (field(rows, row // CHOSEN, ADAPTER) != 0) & (column < PARTS * outputs)
        total = tl.load(deltas + row * deltas_stride + column, mask=adapted, other=0)
    for start in range(0, inputs, DEPTH):
        inside = depth < inputs - start
        left = tl.load(lefts + start, mask=exists & inside[None, :], other=0)
        right = tl.load(rights + start, mask=inside[:, None], other=0)
        total = tl.dot(left, right.to(left.dtype), total, input_precision="ieee")

    if bias is not None:
        total += tl.load(bias + source)
    if PARTS == 2:
        gates, up = tl.split(tl.reshape(total, (ROWS, COLUMNS // 2, 2)))
        result = gate(gates, up, ACTIVATION, LIMIT, SLOPE)
    else:
        result = activate(total, ACTIVATION, LIMIT, SLOPE)
    output = (tl.program_id(1) * (COLUMNS // PARTS) + tl.arange(0, COLUMNS // PARTS))[None, :]
    live = exists & (output < outputs)
    if onto is not None:
        result += tl.load(onto + row * onto_stride + output, mask=live)
    tl.store(out + row * out_stride + output, result, mask=live)


def matmul(
    rows: Tensor,
    count: int,
    tile: Tile,
    x: Tensor,
    matrix: CudaMatrix,
    out: Tensor,
    onto: Tensor | None = None,
    deltas: Tensor | None = None,
    copies: Copies | None = None,
) -> Launch:
    """Over up to `count` rows."""
    name, limit, slope = matrix.activation or (None, None, None)
    columns, inputs = matrix.weight.shape[-2:]
    parts, row_tiles = 2 if matrix.gated else 1, triton.cdiv(count, tile.rows)
    if copies:  # each expert that has any may have one tile that is not full
        reached = min(count * copies.chosen, len(matrix.weight))
        row_tiles = reached + (count * copies.chosen - reached) // tile.rows
    return Launch(
        _matmul,
        # Row tiles come first, so that programs which read the same weights run together.
        (row_tiles, triton.cdiv(columns, tile.columns)),
        rows=rows,
        **strided(x=x, out=out, onto=onto, deltas=deltas),
        weight=matrix.weight,
        bias=matrix.bias,
        inputs=inputs,
        outputs=columns // parts,
        order=copies and copies.order,
        counts=copies and copies.counts,
        EXPERTS=copies and len(copies.counts),
        CHOSEN=copies.chosen if copies else 1,
        SHARING=copies.sharing if copies else 1,
        ACTIVATION=name,
        LIMIT=limit,
        SLOPE=slope,
        PARTS=parts,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def agreeing_tiles(dtype: torch.dtype, place: torch.device) -> list[Rule]:
    """The rules whose tiles give the standard one's bits on this device."""
    rules, count, generator = matmul_rules(dtype), 32, torch.Generator().manual_seed(0)
    x, weight = (torch.randn(size, 512, generator=generator).to(place, dtype) for size in (count, 64))
    rows = torch.tensor([count], device=place)
    products = {rule.tile: torch.zeros(count, len(weight), device=place) for rule in rules}
    for tile, out in products.items():
        matmul(rows, count, tile, x, CudaMatrix(weight), out)()
    return [rule for rule in rules if torch.equal(products[rule.tile], products[rules[-1].tile])]
