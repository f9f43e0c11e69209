"""Ops that make each number from those in its own place, in float32. `out` may be `x`."""

import triton
import triton.language as tl
from torch import Tensor

from logitline_worker.backends.cuda.activations import activate, gate
from logitline_worker.backends.cuda.launch import Launch, strided
from logitline_worker.backends.cuda.rows import ROW_COUNT
from logitline_worker.backends.cuda.workspace import Workspace
from logitline_worker.graph.ops import Activate, Activation
from logitline_worker.graph.values import Add, Multiply, Scale, Value

_BLOCK_VALUES, _MOST_COLUMNS = 2048, 1024


@triton.jit
def own_block(
    rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows [ROWS, 1] and columns [1, COLUMNS], where the rows exist, and where both do."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    exists = row < tl.load(rows + ROW_COUNT)
    return row, column, exists, exists & (column < width)


def add_by_blocks(space: Workspace, kernel: object, out: Tensor, /, **arguments: object) -> None:
    """For a kernel without a sum along a row, which may then be as wide as the logits."""
    width = out.shape[1]
    columns = min(triton.next_power_of_2(width), _MOST_COLUMNS)
    rows = _BLOCK_VALUES // columns
    arguments |= {"rows": space.rows, **strided(out=out), "width": width, "ROWS": rows, "COLUMNS": columns}
    space.program.add(
        lambda size: Launch(kernel, (triton.cdiv(size, rows), triton.cdiv(width, columns)), **arguments)
    )


@triton.jit
def _pointwise(
    rows: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    y: tl.tensor,
    y_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    factor: tl.tensor,
    KIND: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, exists, live = own_block(rows, width, ROWS, COLUMNS)
    result = tl.load(x + row * x_stride + column, mask=live, other=0).to(tl.float32)
    if KIND == "scale":
        result *= factor
    elif KIND == "activate":
        result = activate(result, ACTIVATION, LIMIT, SLOPE)
    elif KIND == "multiply by a column":
        result *= tl.load(y + row * y_stride, mask=exists, other=0).to(tl.float32)
    else:
        other = tl.load(y + row * y_stride + column, mask=live, other=0).to(tl.float32)
        if KIND == "add":
            result += other
        elif KIND == "multiply":
            result *= other
        else:
            result = gate(result, other, ACTIVATION, LIMIT, SLOPE)
    tl.store(out + row * out_stride + column, result, mask=live)


def _add(
    space: Workspace,
    kind: str,
    out: Tensor,
    x: Tensor,
    y: Tensor | None = None,
    factor: float | None = None,
    activation: Activation | None = None,
) -> None:
    name, limit, slope = activation or (None, None, None)
    options = {"factor": factor, "KIND": kind, "ACTIVATION": name, "LIMIT": limit, "SLOPE": slope}
    add_by_blocks(space, _pointwise, out, **strided(x=x, y=y), **options)


def record_pointwise(space: Workspace, op: Add | Multiply | Scale | Activate, out: Value) -> None:
    match op:
        case Add(x, y):
            _add(space, "add", space[out], space[x], space[y])
        case Multiply(x, y):
            kind = "multiply" if y.width == x.width else "multiply by a column"
            _add(space, kind, space[out], space[x], space[y])
        case Scale(x, factor):
            _add(space, "scale", space[out], space[x], factor=float(factor))
        case Activate(x, activation, gated=False):
            _add(space, "activate", space[out], space[x], activation=activation)
        case Activate(x, activation):
            gates, up = x.split(out.width, out.width)
            _add(space, "gate", space[out], space[gates], space[up], activation=activation)


def operand(space: Workspace, x: Value) -> Tensor:
    """As a product takes it: in the compute type, to which the residual stream has to be rounded."""
    values: Tensor = space[x]
    if values.dtype == space.holdings.dtype:
        return values
    rounded = space.scratch("rounded", x.width, dtype=space.holdings.dtype)
    _add(space, "scale", rounded, values, factor=1.0)
    return rounded
