"""A tensor of a checkpoint, which is not read until a back end wants it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

_MXFP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Mxfp4:
    """Each block of 32 inputs has a scale 2^(s - 127), and codes of a sign and three bits of magnitude."""

    codes: Tensor  # uint8 [..., outputs, blocks, 16]; the even input is in the low half of a byte
    scales: Tensor  # uint8 [..., outputs, blocks]

    def dense(self) -> Tensor:
        magnitudes = torch.tensor(_MXFP4_MAGNITUDES)
        codes = torch.stack([self.codes & 15, self.codes >> 4], -1).flatten(-2).long()
        values = torch.cat([magnitudes, -magnitudes])[codes]
        return torch.ldexp(values, self.scales[..., None].int() - 127).flatten(-2)


@dataclass(frozen=True, eq=False)
class Weight:
    """A format and its arrays. Ops that have the same Weight share one copy of it."""

    shape: tuple[int, ...]  # a matrix is [outputs, inputs]
    bits: float  # of one value, as stored
    stored: Callable[[], Tensor | Mxfp4]
    is_bfloat16: bool = False  # which a back end may pack

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self) -> Tensor:
        """Exactly its values: in bfloat16, float16 or float32."""
        stored = self.stored()
        return stored.dense() if isinstance(stored, Mxfp4) else stored

    def changed(self, change: Callable[[Tensor], Tensor]) -> "Weight":
        """Rearranged. `change` is first tried on a tensor without values, to learn the new shape.

        Arithmetic on such a tensor would import torch's compiler, which takes seconds: see `mapped`.
        """
        shape = change(torch.empty(self.shape, device="meta")).shape
        return replace(self, shape=tuple(shape), stored=lambda: change(self.read()))

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Weight":
        """With each value changed, in float32."""
        return Weight(self.shape, 32, lambda: function(self.read().float()))


def joined(parts: Sequence[Weight]) -> Weight:
    """One after another, along the first dimension."""
    if len(parts) == 1:
        return parts[0]
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    widest = max(parts, key=lambda part: part.bits)
    return replace(widest, shape=shape, stored=lambda: torch.cat([part.read() for part in parts]))
