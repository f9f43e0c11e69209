"""A graph is a list of ops. Each makes one value: a row of numbers for every position."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from itertools import accumulate
from typing import NamedTuple

from logitline_worker.graph.weight import Weight


@dataclass(frozen=True)
class Value:
    """Columns of what one op made."""

    graph: "Graph" = field(repr=False)
    base: int  # the number of that op
    start: int
    width: int

    @property
    def is_whole(self) -> bool:
        return self.width == self.graph.nodes[self.base].out.width

    def split(self, *widths: int) -> list["Value"]:
        assert sum(widths) == self.width
        starts = accumulate(widths, initial=self.start)
        return [Value(self.graph, self.base, *part) for part in zip(starts, widths, strict=False)]

    def __add__(self, other: "Value") -> "Value":
        assert other.width == self.width
        return apply(Add(self, other))

    def __mul__(self, other: "Value | float") -> "Value":
        if not isinstance(other, Value):
            return self if other == 1 else apply(Scale(self, other))
        assert other.width in (self.width, 1)
        return apply(Multiply(self, other))


@dataclass(frozen=True)
class Op:
    @property
    def inputs(self) -> list[Value]:
        return [found for each in fields(self) if isinstance(found := getattr(self, each.name), Value)]

    @property
    def weights(self) -> list[Weight]:
        return [found for each in fields(self) if isinstance(found := getattr(self, each.name), Weight)]

    @property
    def width(self) -> int:
        """Of the value that it makes."""
        return self.inputs[0].width


@dataclass(frozen=True)
class Add(Op):
    x: Value
    y: Value


@dataclass(frozen=True)
class Multiply(Op):
    x: Value
    y: Value  # as wide as x, or one column for all of them


@dataclass(frozen=True)
class Scale(Op):
    x: Value
    factor: float


class Node(NamedTuple):
    op: Op
    out: Value


class Origin(NamedTuple):
    """What another process needs to build the same graph, and to show that it has."""

    model: str
    revision: str | None
    context: int | None  # the one that was asked for
    fingerprint: Callable[[str], str]  # from a back end's identity


class Graph:
    """Its last value is the logits."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.origin: Origin | None = None

    @property
    def weights(self) -> set[Weight]:
        return {weight for node in self.nodes for weight in node.op.weights}

    def add(self, op: Op) -> Value:
        self.nodes.append(Node(op, Value(self, len(self.nodes), 0, op.width)))
        return self.nodes[-1].out


def apply(op: Op) -> Value:
    """Add an op to the graph of its inputs."""
    return op.inputs[0].graph.add(op)
