"""What a model's two passes have in common on the device. Their launches keep alive what they use of it."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from logitline_worker.backends.cuda.cache import CudaCache
from logitline_worker.backends.cuda.device import Device, room_for
from logitline_worker.backends.cuda.matmul import Tile
from logitline_worker.backends.cuda.passes import ALIGNMENT
from logitline_worker.graph.ops import Norm
from logitline_worker.graph.rotary import Rotary
from logitline_worker.graph.weight import Weight


def buffer(rows: int, width: int, dtype: torch.dtype, place: torch.device) -> Tensor:
    return torch.empty(rows, width + -width % ALIGNMENT, dtype=dtype, device=place)[:, :width]


def stored_bytes(weight: Weight, dtype: torch.dtype) -> int:
    if len(weight.shape) == 1:
        return 4 * weight.size
    return int(weight.size * weight.bits / 8) if dtype == torch.float32 else dtype.itemsize * weight.size


class Holdings:
    def __init__(self, device: Device, matmul_tiles: Sequence[Tile], cache: CudaCache, context: int) -> None:
        self.device, self.matmul_tiles, self.cache, self.dtype = device, matmul_tiles, cache, cache.kv.dtype
        self._context = context
        self._taken: dict[Hashable, Tensor] = {}

    def matrix(self, weight: Weight) -> Tensor:
        # Widening is lossless, so float32 leaves it to the kernels and reads half the bytes.
        return self._take(weight, weight.read, None if self.dtype == torch.float32 else self.dtype)

    def constant(self, weight: Weight | None) -> Tensor | None:
        return self._take(weight, weight.read, torch.float32) if weight else None

    def gains(self, norm: Norm) -> Tensor:
        read = norm.weight.read if norm.weight else lambda: torch.ones(norm.size)
        return self._take(norm.weight or norm.size, read, torch.float32)

    def angles(self, rotary: Rotary) -> Tensor:
        return self._take(rotary, lambda: rotary.table(self._context), torch.float32)

    def _take(self, key: Hashable, read: Callable[[], Tensor], dtype: torch.dtype | None) -> Tensor:
        if key not in self._taken:
            with room_for("the weights (an update needs room for the old and the new: lower --kv-tokens)"):
                self._taken[key] = read().to(self.device.place, dtype).contiguous()
        return self._taken[key]
