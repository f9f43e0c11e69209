"""The ops by which ranks see each other's values. They only copy, so no sum crosses a rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from logitline_worker.graph.values import Op, Value


class Peers(Protocol):
    """The ranks of a group, as one of them sees them. All must make the same calls in the same order."""

    rank: int
    size: int

    def exchange(self, own: Tensor, widths: Sequence[int], *, for_first: bool = False) -> Sequence[Tensor]:
        """Each rank's [rows, its width]. With `for_first`, ranks other than 0 may get none."""


class OwnColumns(NamedTuple):
    """Each rank has some columns of all rows."""

    peers: Peers
    widths: tuple[int, ...]
    for_first: bool = False  # only rank 0 reads the whole

    def join(self, own: Tensor, out: Tensor) -> None:
        parts = self.peers.exchange(own, self.widths, for_first=self.for_first)
        for part, place in zip(parts, out.split_with_sizes(self.widths, 1), strict=False):
            place.copy_(part)


class Tokens(NamedTuple):
    """Each rank has the right values in the rows whose tokens are its own."""

    peers: Peers
    firsts: tuple[int, ...]

    def join(self, own: Tensor, out: Tensor, tokens: Tensor) -> None:
        parts = self.peers.exchange(own, [own.shape[1]] * len(self.firsts))
        out.copy_(parts[0])
        for first, part in zip(self.firsts[1:], parts[1:], strict=True):
            out.copy_(torch.where(tokens[:, None] >= first, part, out))


@dataclass(frozen=True)
class Gather(Op):
    x: Value
    parts: OwnColumns | Tokens

    @property
    def width(self) -> int:
        return sum(self.parts.widths) if isinstance(self.parts, OwnColumns) else self.x.width
