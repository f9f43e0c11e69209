"""What ranks exchange. It is part of a CUDA graph, so it moves all the rows of the graph's size."""

from functools import partial

from torch import Tensor

from logitline_worker.backends.cuda.workspace import Workspace
from logitline_worker.backends.group.ops import Gather, OwnColumns
from logitline_worker.graph.values import Value


def record_gather(space: Workspace, op: Gather, out: Value) -> None:
    parts, own, whole, tokens = op.parts, space[op.x], space[out], space.program.rows.tokens
    if isinstance(parts, OwnColumns):
        record_columns(space, parts, own, whole)
    else:
        space.program.add(lambda size: partial(parts.join, own[:size], whole[:size], tokens[:size]))


def record_columns(
    space: Workspace, columns: OwnColumns, own: Tensor, out: Tensor, rows_each: int = 1
) -> None:
    space.program.add(lambda size: partial(columns.join, own[: size * rows_each], out[: size * rows_each]))
