"""What a model's two passes have in common on the device. Their launches keep alive what they use of it."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from logitline_worker.backends.cuda.cache import CudaCache
from logitline_worker.backends.cuda.device import Device, room_for
from logitline_worker.backends.cuda.passes import ALIGNMENT
from logitline_worker.backends.cuda.tiles import Rule
from logitline_worker.graph.ops import Norm
from logitline_worker.graph.rotary import Rotary
from logitline_worker.graph.weight import Mxfp4, Weight


def buffer(rows: int, width: int, dtype: torch.dtype, place: torch.device) -> Tensor:
    return torch.empty(rows, width + -width % ALIGNMENT, dtype=dtype, device=place)[:, :width]


def stored_bytes(weight: Weight, dtype: torch.dtype) -> int:
    if len(weight.shape) == 1:
        return 4 * weight.size
    if dtype == torch.float32 and not weight.is_quantized:
        return int(weight.size * weight.bits / 8)
    return dtype.itemsize * weight.size


class Holdings:
    def __init__(self, device: Device, matmul_rules: Sequence[Rule], cache: CudaCache, context: int) -> None:
        self.device, self.matmul_rules, self.cache, self.dtype = device, matmul_rules, cache, cache.kv.dtype
        self._context = context
        self._taken: dict[Hashable, Tensor] = {}

    def matrix(self, weight: Weight) -> Tensor:
        # Widening is lossless, so float32 leaves it to the kernels and reads half the bytes.
        dtype = None if self.dtype == torch.float32 else self.dtype
        return self._take(weight, lambda: self._values(weight), dtype)

    def constant(self, weight: Weight | None) -> Tensor | None:
        return self._take(weight, weight.read, torch.float32) if weight else None

    def gains(self, norm: Norm) -> Tensor:
        read = norm.weight.read if norm.weight else lambda: torch.ones(norm.size)
        return self._take(norm.weight or norm.size, read, torch.float32)

    def angles(self, rotary: Rotary) -> Tensor:
        return self._take(rotary, lambda: rotary.table(self._context), torch.float32)

    def _values(self, weight: Weight) -> Tensor:
        """Quantized ones are widened. Experts in MXFP4 go one at a time, or the host would need gigabytes."""
        stored = weight.stored()
        if not isinstance(stored, Mxfp4):
            return stored if isinstance(stored, Tensor) else stored.dense()
        values = torch.empty(weight.shape, dtype=self.dtype, device=self.device.place)
        for own, codes, scales in zip(values, stored.codes, stored.scales, strict=True):
            own.copy_(Mxfp4(codes, scales).dense())
        return values

    def _take(self, key: Hashable, read: Callable[[], Tensor], dtype: torch.dtype | None) -> Tensor:
        if key not in self._taken:
            with room_for("the weights (an update needs room for the old and the new: lower --kv-tokens)"):
                self._taken[key] = read().to(self.device.place, dtype).contiguous()
        return self._taken[key]
