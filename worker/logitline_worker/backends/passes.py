"""A graph as the two passes that a back end runs, and what they keep in the cache.

`extend` fills the cache for new positions, and stops after the last op that writes to it: what follows
matters only to logits. The values that are alive there are stashed with their position. `read` goes on from
the stash, so sampled tokens, fresh prompts and cached prompts all get their logits from the same code.
"""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass

from logitline_protocol.engine import LoadError
from logitline_worker.backends.fusion import Matmul, Mixture, fuse
from logitline_worker.graph import ops
from logitline_worker.graph.adapters import Site
from logitline_worker.graph.state import KeyValues, Recurrence, Routing
from logitline_worker.graph.values import Add, Graph, Multiply, Node, Op, Scale, Value


@dataclass(frozen=True)
class Layout:
    """What the cache holds for a model. Weights that may replace each other have equal layouts."""

    paged: tuple[KeyValues, ...]  # in a page, for as long as its positions are cached
    stashed: tuple[int, ...]  # also in the page: the width of each stashed value
    windowed: tuple[KeyValues, ...] = ()  # in a window page, which only the next `window` positions need
    window: int = 0
    recurrences: tuple[Recurrence, ...] = ()  # in a state, which belongs to one position
    routings: tuple[Routing, ...] = ()  # in the page


@dataclass(frozen=True)
class Passes:
    extend: list[Node]
    stashed: list[Value]
    read: list[Node]
    layout: Layout

    @property
    def sites(self) -> list[Site]:
        found = {}
        for op, _ in *self.extend, *self.read:
            if isinstance(op, Matmul) and op.layers:
                found[op.site] = Site(op.layers, op.x.width, op.weight.shape[0], op.gated)
            elif isinstance(op, Mixture):
                for number, layers in enumerate(op.layers):
                    gated = number < op.up.shape[0]
                    outputs, inputs = (op.up if gated else op.down).shape[1:]
                    found[op.site + number] = Site(layers, inputs, outputs, gated)
        return [found[number] for number in range(len(found))]


def split(graph: Graph, *, frees_windows: bool) -> Passes:
    nodes = fuse(graph)
    writers = (ops.Store, ops.Convolve, ops.DeltaRule, ops.Route)
    cut = 1 + max((place for place, node in enumerate(nodes) if isinstance(node.op, writers)), default=0)
    extend, read = nodes[:cut], nodes[cut:]
    made = {node.out.base for node in extend}
    crossing = [value for node in read for value in node.op.inputs if value.base in made]
    stashed = sorted(dict.fromkeys(crossing or [extend[-1].out]), key=lambda value: (value.base, value.start))

    # `read` must work at any cached position, so what it attends to stays with the page.
    attends = [(place, op) for place, (op, _) in enumerate(nodes) if isinstance(op, ops.Attend)]
    lasting = {op.state for place, op in attends if place >= cut or not (op.window and frees_windows)}
    states = [node.op.state for node in extend if isinstance(node.op, writers)]
    layout = Layout(
        paged=tuple(state for state in states if isinstance(state, KeyValues) and state in lasting),
        stashed=tuple(value.width for value in stashed),
        windowed=tuple(state for state in states if isinstance(state, KeyValues) and state not in lasting),
        window=max((op.window for _, op in attends if op.state not in lasting), default=0),
        recurrences=tuple(state for state in states if isinstance(state, Recurrence)),
        routings=tuple(state for state in states if isinstance(state, Routing)),
    )
    return Passes(extend, stashed, read, layout)


def refuse_missing(passes: Passes, known: Collection[type[Op]], backend: str) -> None:
    for node in *passes.extend, *passes.read:
        if type(node.op) not in known:
            raise LoadError(
                f"this model needs the op {type(node.op).__name__}, which {backend} does not have"
            )


def refuse_ragged(graph: Graph, multiple: int) -> None:
    """Kernels take their inputs in whole vectors."""
    for op, _ in graph.nodes:
        sizes = {}
        match op:
            case ops.Store(state=state):
                sizes["head_size"] = state.head_size
            case ops.Linear(x) | ops.Norm(x):
                sizes["hidden_size or intermediate_size"] = x.width
            case ops.Experts(down=down):
                sizes["size of an expert"] = down.shape[-1]
            case ops.DeltaRule():
                sizes = {
                    "linear_key_head_dim": op.key_size,
                    "linear_value_head_dim": op.width // op.forget.width,
                }
        for name, size in sizes.items():
            if size % multiple:
                raise LoadError(f"a {name} of {size} is not supported: it must be a multiple of {multiple}")


def share_buffers(
    nodes: list[Node], entering: list[Value], leaving: list[Value], kind: Callable[[int], Hashable]
) -> dict[int, int]:
    """For each base, the base whose buffer it has. A buffer is used again by values of an equal `kind`."""
    last_read = {value.base: place for place, node in enumerate(nodes) for value in node.op.inputs}
    last_read |= dict.fromkeys((value.base for value in leaving), len(nodes))
    homes = {value.base: value.base for value in entering}
    free: dict[Hashable, list[int]] = {}
    for place, (op, out) in enumerate(nodes):
        dying = {value.base for value in op.inputs if last_read[value.base] == place}
        old = _overwritable(op)
        if old and old.base in dying and old.is_whole and kind(old.base) == kind(out.base):
            homes[out.base] = homes[old.base]
            dying.remove(old.base)
        else:
            spare = free.get(kind(out.base))
            homes[out.base] = spare.pop() if spare else out.base
        for base in sorted(dying):
            free.setdefault(kind(base), []).append(homes[base])
    return homes


def _overwritable(op: Op) -> Value | None:
    """An input of which the op reads each number only to make the one in its place."""
    old: Value | None = op.x if isinstance(op, Add | Multiply | Scale) else getattr(op, "onto", None)
    return old if old and [value.base for value in op.inputs].count(old.base) == 1 else None
