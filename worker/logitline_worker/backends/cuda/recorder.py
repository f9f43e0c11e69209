"""Turns each op of a pass into the launches of its kernels."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from logitline_worker.backends.cuda import attending, experts, gather, recurrences, rowwise
from logitline_worker.backends.cuda.holdings import Holdings
from logitline_worker.backends.cuda.launch import strided
from logitline_worker.backends.cuda.matmul import CudaMatrix
from logitline_worker.backends.cuda.pointwise import operand, record_pointwise
from logitline_worker.backends.cuda.products import record_product
from logitline_worker.backends.cuda.rows import POSITION, TOKEN
from logitline_worker.backends.cuda.workspace import Workspace
from logitline_worker.backends.fusion import AttendHeads, Lookup, Matmul, Mixture, StoreHeads
from logitline_worker.backends.group.ops import Gather
from logitline_worker.graph import ops
from logitline_worker.graph.values import Add, Multiply, Node, Op, Scale, Value


class Recorder(Workspace):
    """Only its `program` is kept, because a graph's weights may keep a checkpoint's files mapped."""

    def __init__(
        self, holdings: Holdings, nodes: Sequence[Node], capacity: int, buffers: Mapping[int, Tensor]
    ) -> None:
        tiles = (attending.tile_rows(op, holdings) for op, _ in nodes if isinstance(op, AttendHeads))
        super().__init__(holdings, capacity, max(tiles, default=capacity), buffers)

    def record(self, node: Node) -> None:
        RECORDERS[type(node.op)](self, node.op, node.out)

    def stash(self, values: Sequence[Value], *, restore: bool) -> None:
        for value, kept in zip(values, self.holdings.cache.stashes, strict=True):
            self.program.add_by_rows(
                rowwise.stash, 1, value.width, **strided(x=self[value]), kept=kept, RESTORE=restore
            )


def _record_lookup(space: Workspace, op: Lookup, out: Value) -> None:
    space.program.add_by_rows(
        rowwise.embed,
        1,
        out.width,
        table=space.holdings.matrix(op.table),
        first=op.first,
        entries=op.table.shape[0],
        **strided(out=space[out], onto=space[op.onto]),
        FIELD=TOKEN if op.by == "token" else POSITION,
    )


def _record_norm(space: Workspace, op: ops.Norm, out: Value) -> None:
    groups = out.width // op.size
    space.program.add_by_rows(
        rowwise.normalize,
        groups,
        op.size,
        **strided(x=space[op.x], out=space[out]),
        weight=space.holdings.gains(op),
        bias=space.holdings.constant(op.bias),
        epsilon=op.epsilon,
        GROUPS=groups,
    )


def _record_matmul(space: Workspace, op: Matmul, out: Value) -> None:
    holdings = space.holdings
    matrix = CudaMatrix(holdings.matrix(op.weight), holdings.constant(op.bias), op.activation, op.gated)
    record_product(space, op.site, operand(space, op.x), matrix, space[out], space[op.onto])


RECORDERS: dict[type[Op], Callable[[Workspace, Any, Value], None]] = {
    **dict.fromkeys((Add, Multiply, Scale, ops.Activate), record_pointwise),
    Lookup: _record_lookup,
    ops.Norm: _record_norm,
    Matmul: _record_matmul,
    ops.Rotate: attending.record_rotation,
    StoreHeads: attending.record_store,
    AttendHeads: attending.record_attention,
    ops.Route: experts.record_route,
    Mixture: experts.record_experts,
    ops.Convolve: recurrences.record_convolution,
    ops.DeltaRule: recurrences.record_delta_rule,
    Gather: gather.record_gather,
}
