"""A graph's passes, and the type in which each value is kept."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from logitline_worker.backends.fusion import AttendHeads, Lookup, Matmul, Mixture, StoreHeads
from logitline_worker.backends.group.ops import Gather
from logitline_worker.backends.passes import Layout, Passes, refuse_ragged, split
from logitline_worker.graph.values import Add, Graph, Node

ALIGNMENT = 16  # values; it lets the kernels load 16 bytes at a time


@dataclass(frozen=True, kw_only=True)
class CudaLayout(Layout):
    stashed_types: tuple[torch.dtype, ...]


def prepare(graph: Graph, dtype: torch.dtype) -> Passes:
    passes = split(graph, frees_windows=True)
    refuse_ragged(graph, ALIGNMENT)
    types = value_types([*passes.extend, *passes.read], dtype)
    stashed_types = tuple(types[value.base] for value in passes.stashed)
    return replace(passes, layout=CudaLayout(**vars(passes.layout), stashed_types=stashed_types))


def value_types(nodes: Sequence[Node], dtype: torch.dtype) -> dict[int, torch.dtype]:
    """By base: the compute type for what products read, unless it is the residual stream. Else float32."""
    multiplied, summed = set(), {nodes[-1].out.base}
    for op, out in nodes:
        if isinstance(op, Matmul | Mixture):
            multiplied.add(op.x.base)
        elif isinstance(op, StoreHeads | AttendHeads):
            multiplied |= {value.base for value in op.inputs}
        if isinstance(op, Add):
            summed |= {op.x.base, out.base}
        elif isinstance(op, Lookup | Matmul) and op.onto:
            summed |= {op.onto.base, out.base}
    # A rank's part and the gathered whole are one value, and have the type that it has on one device.
    same = {out.base: op.x.base if isinstance(op, Gather) else out.base for op, out in nodes}
    rounded = set(map(same.get, multiplied)) - set(map(same.get, summed))
    return {base: dtype if value in rounded else torch.float32 for base, value in same.items()}
