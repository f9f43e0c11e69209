"""Which rank computes which columns of each value.

Matrices are divided by their outputs, and attention and recurrences by their heads. The ops between them
compute the columns that their readers want, and a value is gathered where a reader wants others.
What has fewer heads or panels than there are ranks is computed whole by each.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from logitline_worker.backends.fusion import Matmul, Mixture
from logitline_worker.graph import ops
from logitline_worker.graph.values import Add, Multiply, Node, Op, Scale, Value
from logitline_worker.graph.weight import OUTPUTS_TOGETHER

Owners = NDArray[np.int64]  # a rank for each column
Want = tuple[Value, Owners | None]  # None: every rank wants all of it

_PANEL = 32  # outputs that the kernels compute together
_NOBODY = -1


class Division(NamedTuple):
    owners: Owners | None  # of the op's own value, or of a Store's keys. None: every rank computes all.
    is_gathered: bool


def by_panels(width: int, ranks: int) -> Owners | None:
    panels = -(-width // _PANEL)
    owners = _evenly(panels, panels * _PANEL, ranks)
    return None if owners is None else owners[:width]


def divide(nodes: Sequence[Node], ranks: int) -> dict[int, Division]:
    """For the base of each fused node."""
    by_heads = _by_heads(nodes, ranks)
    logits = nodes[-1].out
    # A router is too small to repay a gather.
    routers = {op.logits.base for op, _ in nodes if isinstance(op, ops.Route)}
    wants: defaultdict[int, list[Want]] = defaultdict(list)
    divisions = {}
    for op, out in reversed(nodes):
        wanted = _agreed(wants[out.base], out.width)
        if isinstance(op, ops.Store | ops.Attend | ops.DeltaRule):
            owners = by_heads.get(out.base)
        elif wanted is not None:
            owners = wanted
        elif out == logits or (isinstance(op, Matmul | Mixture) and out.base not in routers):
            owners = by_panels(out.width, ranks)
        else:
            owners = by_heads.get(out.base)
        if owners is not None and not _can_divide(op, owners):
            owners = None
        is_gathered = owners is not None and out.width > 0 and not np.array_equal(owners, wanted)  # type: ignore[arg-type]
        divisions[out.base] = Division(owners, is_gathered)
        for _, (value, theirs) in wants_of(op, owners, ranks):
            wants[value.base].append((value, theirs))
    return divisions


def wants_of(op: Op, owners: Owners | None, ranks: int) -> Iterator[tuple[str, Want]]:
    """For each field of an op that is an input: the columns that each rank needs of it."""
    for name, value in vars(op).items():
        if not isinstance(value, Value):
            continue
        if owners is None or (isinstance(op, Matmul | Mixture) and name != "onto"):
            yield name, (value, None)
        elif isinstance(op, ops.DeltaRule):
            yield name, (value, _evenly(op.keys.width // op.key_size, value.width, ranks))
        else:
            yield name, (value, owners if value.width == len(owners) else None)


def _evenly(units: int, width: int, ranks: int) -> Owners | None:
    """Rank 0 never has more than another, since it also samples."""
    if units < ranks:
        return None
    return np.repeat(np.arange(ranks), np.diff(np.arange(ranks + 1) * units // ranks) * (width // units))


def _by_heads(nodes: Sequence[Node], ranks: int) -> dict[int, Owners | None]:
    """For the ops that have heads, and for the gates and norms that follow them."""
    found: dict[int, Owners | None] = {}
    for op, out in nodes:
        if isinstance(op, ops.Store | ops.Attend):
            found[out.base] = _evenly(op.state.heads, op.inputs[0].width, ranks)
        elif isinstance(op, ops.DeltaRule):
            found[out.base] = _evenly(op.keys.width // op.key_size, out.width, ranks)
        elif isinstance(op, Multiply | ops.Norm) and op.x.is_whole and op.x.base in found:
            found[out.base] = found[op.x.base]
    return found


def _agreed(wants: Sequence[Want], width: int) -> Owners | None:
    """The one division that gives all readers what they want, if there is any."""
    agreed = np.full(width, _NOBODY)
    for value, owners in wants:
        part = agreed[value.start : value.start + value.width]
        if owners is None or ((part != _NOBODY) & (part != owners)).any():
            return None
        part[:] = owners
    return None if _NOBODY in agreed else agreed


def _can_divide(op: Op, owners: Owners) -> bool:
    cuts = np.flatnonzero(np.diff(owners)) + 1
    match op:
        case ops.Store() | ops.Attend() | ops.DeltaRule():
            return True
        case ops.Norm():
            return not (cuts % op.size).any()
        case ops.Activate(gated=True):
            return False
        case Matmul() | Mixture() | Add() | Multiply() | Scale() | ops.Activate() | ops.Convolve():
            return not (cuts % OUTPUTS_TOGETHER).any()
    return False
