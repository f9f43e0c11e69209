"""One rank's share of a graph. It is made of the whole graph's fused ops, so each sum and rounding stays."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from logitline_protocol.engine import LoadError
from logitline_worker.backends.fusion import FusedGraph, Lookup, Matmul, Mixture, fuse
from logitline_worker.backends.group.division import Owners, by_panels, divide, wants_of
from logitline_worker.backends.group.ops import Gather, OwnColumns, Peers, Tokens
from logitline_worker.graph import ops
from logitline_worker.graph.adapters import Delta
from logitline_worker.graph.values import Graph, Op, Value
from logitline_worker.graph.weight import Weight

Numbers = NDArray[np.int64]  # in rising order


class Share:
    def __init__(self, whole: Graph, peers: Peers) -> None:
        nodes = fuse(whole)
        heads = max((op.state.heads for op, _ in nodes if isinstance(op, ops.Store)), default=peers.size)
        if peers.size > heads:
            raise LoadError(
                f"--tensor-parallel {peers.size} is more than the model's key-value heads, which are {heads}"
            )
        self.graph = FusedGraph()
        self.outputs: dict[int, Numbers] = {}  # the rank's own, for each site that is divided
        self._peers = peers
        self._picked: dict[tuple[Weight, bytes], Weight] = {}
        # By the whole graph's bases: a value's columns, with their owners if they are not all.
        self._made: dict[int, tuple[Value, Owners | None]] = {}
        divisions = divide(nodes, peers.size)
        for op, out in nodes:
            owners, is_gathered = divisions[out.base]
            inputs = {name: self._input(*want) for name, want in wants_of(op, owners, peers.size)}
            own = self._add(replace(op, **inputs), owners)
            if is_gathered and owners is not None:
                own, owners = self.graph.add(Gather(own, self._columns(owners, out == nodes[-1].out))), None
            self._made[out.base] = own, owners

    def _input(self, value: Value, wanted: Owners | None) -> Value:
        made, owners = self._made[value.base]
        if wanted is None:
            return replace(made, start=value.start, width=value.width)
        own = self._own(wanted)
        if owners is not None:
            return replace(made, start=len(self._own(owners[: value.start])), width=len(own))
        assert own[-1] - own[0] == len(own) - 1
        return replace(made, start=value.start + int(own[0]), width=len(own))

    def _add(self, op: Op, owners: Owners | None) -> Value:
        """`op` has the rank's inputs, but still the whole weights and state."""
        if isinstance(op, Lookup) and op.by == "token":
            return self._add_lookup(op)
        if isinstance(op, Mixture):
            return self.graph.add(self._mixture(op, owners))
        if owners is None:
            return self.graph.add(op)
        own = self._own(owners)
        match op:
            case Matmul():
                rows = _with_ups(own, len(owners)) if op.gated else own
                self.outputs[op.site] = rows
                op = replace(op, weight=self._pick(op.weight, rows), bias=op.bias and op.bias.picked(rows))
            case ops.Store(state=state):
                op = replace(op, state=replace(state, heads=state.heads * len(own) // len(owners)))
            case ops.Attend(state=state):
                heads = self._own(owners[:: state.head_size])
                state = replace(state, heads=state.heads * len(own) // len(owners))
                op = replace(op, state=state, sinks=op.sinks and op.sinks.picked(heads))
            case ops.Convolve(state=state):
                state = replace(state, size=state.size * len(own) // len(owners))
                op = replace(op, state=state, taps=op.taps.picked(own))
            case ops.DeltaRule(state=state):
                heads = self._own(owners[:: len(owners) // op.log_rate.size])
                op = replace(
                    op,
                    state=replace(state, size=state.size * len(own) // len(owners)),
                    log_rate=op.log_rate.picked(heads),
                    forget_bias=op.forget_bias.picked(heads),
                )
        return self.graph.add(op)

    def _add_lookup(self, op: Lookup) -> Value:
        """The table is divided by tokens, as the output head is, which may be the same weight."""
        if (owners := by_panels(op.table.shape[0], self._peers.size)) is None:
            return self.graph.add(op)
        own = self._own(owners)
        found = self.graph.add(replace(op, table=self._pick(op.table, own), first=int(own[0])))
        firsts = tuple(np.searchsorted(owners, range(self._peers.size)).tolist())
        return self.graph.add(Gather(found, Tokens(self._peers, firsts)))

    def _mixture(self, op: Mixture, owners: Owners | None) -> Mixture:
        """Every rank has its outputs of every expert, so their work is equal however rows are routed."""
        experts, _, gates = op.down.shape
        if (of_gates := by_panels(gates, self._peers.size)) is not None:
            rows = _with_ups(self._own(of_gates), gates)
            up, bias = op.up.picked(rows, 1), op.up_bias and op.up_bias.picked(rows, 1)
            op = replace(op, up=up, up_bias=bias, gates=self._columns(of_gates))
            self.outputs |= dict.fromkeys(range(op.site, op.site + len(op.layers) // 2), rows)
        if owners is not None:
            rows = self._own(owners)
            op = replace(
                op, down=op.down.picked(rows, 1), down_bias=op.down_bias and op.down_bias.picked(rows, 1)
            )
            self.outputs |= dict.fromkeys(range(op.site + experts, op.site + len(op.layers)), rows)
        return op

    def _own(self, owners: Owners) -> Numbers:
        return np.flatnonzero(owners == self._peers.rank)

    def _columns(self, owners: Owners, for_first: bool = False) -> OwnColumns:
        return OwnColumns(self._peers, tuple(np.bincount(owners).tolist()), for_first)

    def _pick(self, weight: Weight, rows: Numbers) -> Weight:
        """Ops that had one Weight still do."""
        return self._picked.setdefault((weight, rows.tobytes()), weight.picked(rows))


def own_deltas(deltas: Sequence[Delta], outputs: Numbers | None) -> list[Delta]:
    """What a site's deltas add to these of its outputs. None is all.

    One that adds to none of them stays beside the others, whose latents' places may decide an order of sums.
    """
    if outputs is None:
        return list(deltas)
    own = []
    for delta in deltas:
        start, end = np.searchsorted(outputs, [delta.start, delta.start + len(delta.up)]).tolist()
        up = delta.up[torch.from_numpy(outputs[start:end] - delta.start)]
        own.append(delta._replace(start=start, up=up))
    return own if any(len(delta.up) for delta in own) else []


def _with_ups(gates: Numbers, width: int) -> Numbers:
    return np.concatenate([gates, gates + width])
