"""out[row, output] = x[row, :] . weight[output, :], on the tensor cores for a 16-bit x.

Each output is one float32 accumulator that takes the inputs in order. The sum is never split, so the
shape of a tile decides only who computes an output.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from logitline_worker.backends.cuda.activations import activate, gate
from logitline_worker.backends.cuda.launch import Launch, strided
from logitline_worker.backends.cuda.rows import ROW_COUNT
from logitline_worker.graph.ops import Activation


class CudaMatrix(NamedTuple):
    weight: Tensor  # [outputs, inputs], contiguous
    bias: Tensor | None = None
    activation: Activation | None = None
    gated: bool = False


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# Few rows wait for their weights, so their tiles are narrow enough to give every multiprocessor one.
# All fit the 99 KiB of shared memory that the smallest supported GPUs have.
_TENSOR_CORE_TILES = (Tile(16, 32, 256, 4, 4), Tile(64, 32, 128, 4, 4), Tile(128, 128, 64, 8, 3))
_FLOAT32_TILES = (Tile(16, 32, 32, 4, 3), Tile(64, 64, 16, 4, 3))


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
    weight: tl.tensor,
    bias: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    count = tl.load(rows + ROW_COUNT)
    if tl.program_id(0) * ROWS >= count:
        return
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    # With two parts, a gate's column lies beside its up projection's. Columns past the end wrap around.
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    source = (column % PARTS * outputs + column // PARTS % outputs).to(tl.int64)
    depth = tl.arange(0, DEPTH)
    lefts, rights = x + row * x_stride + depth[None, :], weight + source * inputs + depth[:, None]
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for start in range(0, inputs, DEPTH):
        inside = depth < inputs - start
        left = tl.load(lefts + start, mask=(row < count) & inside[None, :], other=0)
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
    live = (row < count) & (output < outputs)
    if onto is not None:
        result += tl.load(onto + row * onto_stride + output, mask=live)
    tl.store(out + row * out_stride + output, result, mask=live)


def matmul(
    rows: Tensor, count: int, tile: Tile, x: Tensor, matrix: CudaMatrix, out: Tensor, onto: Tensor | None
) -> Launch:
    name, limit, slope = matrix.activation or (None, None, None)
    columns, inputs = matrix.weight.shape
    parts = 2 if matrix.gated else 1
    return Launch(
        _matmul,
        # Row tiles come first, so that programs which read the same weights run together.
        (triton.cdiv(count, tile.rows), triton.cdiv(columns, tile.columns)),
        rows=rows,
        **strided(x=x, out=out, onto=onto),
        weight=matrix.weight,
        bias=matrix.bias,
        inputs=inputs,
        outputs=columns // parts,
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


def tile_for(count: int, tiles: Sequence[Tile]) -> Tile:
    return next((tile for tile in tiles if count <= 2 * tile.rows), tiles[-1])


def agreeing_tiles(dtype: torch.dtype, place: torch.device) -> list[Tile]:
    """The largest tile, and those that give the same bits on this device.

    Tiles may compile to different instructions, and NVIDIA does not specify how each one rounds.
    """
    tiles = _FLOAT32_TILES if dtype == torch.float32 else _TENSOR_CORE_TILES
    count, generator = 32, torch.Generator().manual_seed(0)
    x, weight = (torch.randn(size, 512, generator=generator).to(place, dtype) for size in (count, 64))
    rows = torch.tensor([count], device=place)
    products = torch.zeros(len(tiles), count, len(weight), device=place)
    for tile, out in zip(tiles, products, strict=True):
        matmul(rows, count, tile, x, CudaMatrix(weight), out, onto=None)()
    return [tile for tile, out in zip(tiles, products, strict=True) if torch.equal(out, products[-1])]
