"""What an op's launches are recorded with: a pass's program, its values' buffers, and scratch."""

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
        self._scratch: dict[object, Tensor] = {}

    def __getitem__(self, value: Value | None) -> Any:
        """Its buffer, or None for none."""
        return value and self._buffers[value.base][:, value.start : value.start + value.width]

    def scratch(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """[row, *shape], for use within one op. It serves one layer after another."""
        if (key := (name, shape, dtype)) not in self._scratch:
            place = self.holdings.device.place
            self._scratch[key] = torch.empty(self._capacity, *shape, dtype=dtype, device=place)
        return self._scratch[key]
