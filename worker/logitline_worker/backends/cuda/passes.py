"""Which graphs the kernels can run, and the type in which each value is kept."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from logitline_protocol.engine import LoadError
from logitline_worker.backends.fusion import AttendHeads, Lookup, Matmul, StoreHeads
from logitline_worker.backends.passes import Layout, Passes, refuse_missing, refuse_ragged, split
from logitline_worker.graph.ops import Norm
from logitline_worker.graph.values import Graph, Node

ALIGNMENT = 16  # values; it lets the kernels load 16 bytes at a time
_NAME = "the CUDA back end"


@dataclass(frozen=True, kw_only=True)
class CudaLayout(Layout):
    stashed_types: tuple[torch.dtype, ...]


def prepare(graph: Graph, dtype: torch.dtype) -> Passes:
    passes = split(graph, frees_windows=False)
    refuse_missing(passes, (Lookup, Norm, Matmul, StoreHeads, AttendHeads), _NAME)
    refuse_ragged(graph, ALIGNMENT)
    nodes = [*passes.extend, *passes.read]
    types = value_types(nodes, dtype)
    _refuse_unlike_attention(passes.layout, nodes)
    for op, _ in nodes:
        operands = [op.x] if isinstance(op, Matmul) else op.inputs if isinstance(op, StoreHeads) else []
        if any(types[value.base] != dtype for value in operands):
            raise LoadError(
                f"this model multiplies its residual stream without a norm, which {_NAME} "
                "does only with --dtype float32"
            )
    stashed_types = tuple(types[value.base] for value in passes.stashed)
    return replace(passes, layout=CudaLayout(**vars(passes.layout), stashed_types=stashed_types))


def value_types(nodes: Sequence[Node], dtype: torch.dtype) -> dict[int, torch.dtype]:
    """By base: float32 for the residual stream and the logits, and the compute type for all else."""
    precise = {nodes[-1].out.base}
    for op, out in nodes:
        if isinstance(op, Lookup | Matmul) and op.onto:
            precise |= {op.onto.base, out.base}
    return {out.base: torch.float32 if out.base in precise else dtype for _, out in nodes}


def _refuse_unlike_attention(layout: Layout, nodes: Sequence[Node]) -> None:
    """All layers share one array of keys and values, and one division of a step's rows into tiles."""
    shapes = {(state.heads, state.head_size) for state in layout.paged}
    widths = {op.queries.width for op, _ in nodes if isinstance(op, AttendHeads)}
    if len(shapes) > 1 or len(widths) > 1:
        raise LoadError(
            f"this model's layers differ in the number or size of their heads, which {_NAME} does not support"
        )
