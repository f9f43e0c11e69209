"""Neighbouring ops that one kernel does together. An op is absorbed only if nothing else reads its value."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from logitline_worker.backends.group.ops import OwnColumns
from logitline_worker.graph import ops
from logitline_worker.graph.rotary import Rotary
from logitline_worker.graph.values import Add, Graph, Node, Op, Value

Kind = TypeVar("Kind", bound=Op)


@dataclass(frozen=True)
class Lookup(ops.Embed):
    onto: Value | None = None  # is added to the result
    first: int = 0  # the entry at which the table starts; a row that it lacks gets any other


@dataclass(frozen=True)
class Matmul(ops.Linear):
    activation: ops.Activation | None = None
    gated: bool = False
    onto: Value | None = None  # is added last
    site: int = -1  # its number among the matrices that have layers

    @property
    def width(self) -> int:
        return super().width // (1 + self.gated)


@dataclass(frozen=True)
class Mixture(ops.Experts):
    site: int = -1  # that of its first matrix
    gates: OwnColumns | None = None  # where ranks divide `up`, and join its results before `down`


class HeadChanges(NamedTuple):
    """What happens to each head of queries or keys on its way in."""

    norm: ops.Norm | None = None
    rotary: Rotary | None = None


@dataclass(frozen=True)
class StoreHeads(ops.Store):
    changes: HeadChanges = HeadChanges()  # noqa: RUF009 (it is immutable)


@dataclass(frozen=True)
class AttendHeads(ops.Attend):
    changes: HeadChanges = HeadChanges()  # noqa: RUF009


class FusedGraph(Graph):
    """One whose ops are fused already."""


def fuse(graph: Graph) -> list[Node]:
    """The same values, with every Embed, Linear, Experts, Store and Attend in its fused form."""
    if isinstance(graph, FusedGraph):
        return graph.nodes
    fusion = _Fusion(graph)
    for op, out in graph.nodes:
        fusion.nodes[out.base] = Node(fusion.fused(op), out)
    return list(fusion.nodes.values())


class _Fusion:
    def __init__(self, graph: Graph) -> None:
        self.nodes: dict[int, Node] = {}
        self._readers = Counter(value.base for node in graph.nodes for value in node.op.inputs)
        self._sites = 0

    def fused(self, op: Op) -> Op:
        match op:
            case ops.Embed():
                return Lookup(**vars(op))
            case ops.Linear():
                return Matmul(**vars(op), site=self._next_sites(int(bool(op.layers))))
            case ops.Experts():
                return Mixture(**vars(op), site=self._next_sites(len(op.layers)))
            case ops.Activate(x, activation, gated):
                if (matmul := self._maker(x, Matmul)) and not (matmul.activation or matmul.onto):
                    del self.nodes[x.base]
                    return replace(matmul, activation=activation, gated=gated)
            case Add(x, y):
                maker = self._maker(y, Matmul) or self._maker(y, Lookup)
                if maker and not (maker.onto or getattr(maker, "gated", False)):
                    del self.nodes[y.base]
                    return replace(maker, onto=x)
            case ops.Store(keys, values, state):
                keys, changes = self._head_changes(keys, state.head_size)
                return StoreHeads(keys, values, state, changes)
            case ops.Attend(queries, state):
                queries, changes = self._head_changes(queries, state.head_size)
                return replace(AttendHeads(**vars(op)), queries=queries, changes=changes)
        return op

    def _next_sites(self, count: int) -> int:
        first, self._sites = self._sites, self._sites + count
        return first if count else -1

    def _head_changes(self, x: Value, size: int) -> tuple[Value, HeadChanges]:
        changes = HeadChanges()
        if rotate := self._maker(x, ops.Rotate):
            del self.nodes[x.base]
            x, changes = rotate.x, HeadChanges(rotary=rotate.rotary)
        if (norm := self._maker(x, ops.Norm)) and norm.size == size and norm.bias is None:
            del self.nodes[x.base]
            x, changes = norm.x, changes._replace(norm=norm)
        return x, changes

    def _maker(self, value: Value, kind: type[Kind]) -> Kind | None:
        op = self.nodes[value.base].op
        return op if isinstance(op, kind) and value.is_whole and self._readers[value.base] == 1 else None
