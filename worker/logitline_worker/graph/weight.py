"""A tensor of a checkpoint, which is not read until a back end wants it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from logitline_worker.graph.quantized import KINDS, Array, Quantized

LARGEST_MXFP4_SCALE = 252  # above it, a value may be infinite in float32
OUTPUTS_TOGETHER = 16  # a back end may need so many of one kind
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

    def in_gguf_order(self) -> Quantized:
        first, second = (
            torch.stack([half & 15, half >> 4], -1).flatten(-2) for half in self.codes.chunk(2, -1)
        )
        return Quantized("MXFP4", torch.cat([self.scales[..., None], first | second << 4], -1).flatten(-2))


@dataclass(frozen=True, eq=False)
class Weight:
    """A format and its arrays. Ops that have the same Weight share one copy of it."""

    shape: tuple[int, ...]  # a matrix is [outputs, inputs]
    bits: float  # of one value, as stored
    stored: Callable[[], Tensor | Mxfp4 | Quantized]
    is_bfloat16: bool = False  # which a back end may pack
    is_quantized: bool = False
    parts: tuple["Weight", ...] = ()  # of a quantized one that was joined, each of which has its own kind
    kind: str = ""  # of one whose `stored` gives Quantized

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self) -> Tensor:
        """Exactly its values: in bfloat16, float16 or float32."""
        stored = self.stored()
        return stored if isinstance(stored, Tensor) else stored.dense()

    def quantized(self) -> list[Quantized]:
        """Of one that `is_quantized`: its outputs, one part after another."""
        if self.parts:
            return [each for part in self.parts for each in part.quantized()]
        stored = self.stored()
        assert not isinstance(stored, Tensor)
        return [stored.in_gguf_order() if isinstance(stored, Mxfp4) else stored]

    def changed(self, change: Callable[[Tensor], Tensor]) -> "Weight":
        """Rearranged. `change` is first tried on a tensor without values, to learn the new shape.

        Arithmetic on such a tensor would import torch's compiler, which takes seconds: see `mapped`.
        """
        shape = change(torch.empty(self.shape, device="meta")).shape
        bits = 32 if self.is_quantized else self.bits
        return Weight(tuple(shape), bits, lambda: change(self.read()), self.is_bfloat16)

    def has_whole_blocks(self, columns: int) -> bool:
        """Whether it is quantized, and each so many of its columns have bytes of their own."""
        return bool(self.kind) and columns % KINDS[self.kind].inputs == 0

    def reordered(self, change: Callable[[Tensor], Tensor], columns: int = 0) -> "Weight":
        """Like `changed`, for a change that leaves the last dimension alone. It stays quantized.

        Or the change moves so many `columns` at a time, and it stays quantized if those are whole blocks.
        """
        if self.parts or not self.is_quantized or (columns and not self.has_whole_blocks(columns)):
            return self.changed(change)

        def stored() -> Quantized:
            [whole] = self.quantized()
            return replace(whole, data=change(whole.data))

        return replace(self, shape=self.changed(change).shape, stored=stored)

    def picked(self, outputs: Array, dimension: int = 0) -> "Weight":
        """Only these, which are in rising order. It keeps its format, since no block spans two outputs."""
        if self.parts:
            ends = np.cumsum([part.shape[0] for part in self.parts])
            each = zip(self.parts, np.split(outputs, np.searchsorted(outputs, ends[:-1])), ends, strict=True)
            return joined([part.picked(own - end + part.shape[0]) for part, own, end in each if len(own)])

        def of(array: Tensor) -> Tensor:
            return array.index_select(dimension, torch.from_numpy(outputs))

        def stored() -> Tensor | Mxfp4 | Quantized:
            whole = self.stored()
            if isinstance(whole, Mxfp4):
                return Mxfp4(of(whole.codes), of(whole.scales))
            return replace(whole, data=of(whole.data)) if isinstance(whole, Quantized) else of(whole)

        shape = (*self.shape[:dimension], len(outputs), *self.shape[dimension + 1 :])
        return replace(self, shape=shape, stored=stored)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Weight":
        """With each value changed, in float32."""
        return Weight(self.shape, 32, lambda: function(self.read().float()))


def joined(parts: Sequence[Weight]) -> Weight:
    """One after another, along the first dimension."""
    if len(parts) == 1:
        return parts[0]
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])

    def stored() -> Tensor:
        return torch.cat([part.read() for part in parts])

    if all(part.is_quantized and part.shape[0] % OUTPUTS_TOGETHER == 0 for part in parts):
        bits = sum(part.bits * part.size for part in parts) / math.prod(shape)
        return Weight(shape, bits, stored, is_quantized=True, parts=tuple(parts))
    bits = max(32 if part.is_quantized else part.bits for part in parts)
    return Weight(shape, bits, stored, max(parts, key=lambda part: part.bits).is_bfloat16)
