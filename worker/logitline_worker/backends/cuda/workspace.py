"""What an op's launches are recorded with: a pass's program, its values' buffers, and scratch."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from logitline_worker.backends.cuda.holdings import Holdings
from logitline_worker.backends.cuda.program import CudaProgram
from logitline_worker.graph.values import Value


class Workspace:
    def __init__(
        self, holdings: Holdings, capacity: int, tile_rows: int, buffers: Mapping[int, Tensor]
    ) -> None:
        """For runs of up to `capacity` rows. `buffers` has one for each base."""
        self.holdings, self.program = holdings, CudaProgram(holdings.device, capacity, tile_rows)
        self.rows = self.program.rows.numbers
        self._capacity, self._buffers = capacity, buffers
        self._scratch: dict[tuple[str, torch.dtype], Tensor] = {}

    def __getitem__(self, value: Value | None) -> Any:
        """Its buffer, or None for none."""
        return value and self._buffers[value.base][:, value.start : value.start + value.width]

    def scratch(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """[row, *shape], for use within one op. All of one name and type share their memory."""
        if (name, dtype) not in self._scratch:
            self._scratch[name, dtype] = torch.empty(0, dtype=dtype, device=self.holdings.device.place)
        room, size = self._scratch[name, dtype], self._capacity * math.prod(shape)
        # Earlier views move with it, and no launch takes an address before all are recorded.
        return room.resize_(max(size, len(room)))[:size].view(self._capacity, *shape)
