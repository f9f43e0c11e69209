"""The kernel interface on the CPU."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from logitline_protocol.machine import mappable_memory, usable_memory
from logitline_worker.kernels.cpu import attention, matmul, select
from logitline_worker.kernels.cpu.build import load_kernels
from logitline_worker.kernels.cpu.cache import CpuCache, page_bytes
from logitline_worker.kernels.cpu.memory import Arena, address, allocate
from logitline_worker.kernels.cpu.program import CpuMatrix, CpuProgram
from logitline_worker.kernels.cpu.rows import ROW_BLOCK
from logitline_worker.kernels.cpu.simd import LANES
from logitline_worker.kernels.cpu.team import Team
from logitline_worker.kernels.cpu.tile import PANEL
from logitline_worker.kernels.cpu.weights import store_weights
from logitline_worker.kernels.interface import Activation, CacheShape
from logitline_worker.kernels.picks import RESULT, TOP, PickResults, PickTable

_ACTIVATIONS = {None: matmul.IDENTITY, "silu": matmul.SILU, "gelu": matmul.GELU}
_LOGIT_BYTES = 40 << 20
_MOST_CACHE_BYTES = 4 << 30


class CpuBackend:
    # Raise the number with any change to an order of operations, here or in the sampler.
    identity = "cpu-1 float32"
    step_tokens = 264
    cheap_rows = 8

    def __init__(self, threads: int, report: Callable[[str], None]) -> None:
        self.kernels = load_kernels(report)
        self.team = Team(threads, self.kernels.lead, self.kernels.help)
        self.team.reserve_scratch(max(matmul.SCRATCH_FLOATS, select.SCRATCH_FLOATS))
        self._arena = Arena()
        self._select_job = np.zeros(1, select.SELECT)
        job = address(self._select_job)
        self._select_task = np.array([[self.kernels.select.compiled.address, job, 0, job, 1]], np.int64)

    @property
    def compilations(self) -> int:
        return self.kernels.counter.count

    def logit_rows(self, vocabulary: int) -> int:
        return min(max(_LOGIT_BYTES // (4 * vocabulary), 1), ROW_BLOCK)

    def matrix(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        activation: Activation | None = None,
        gated: bool = False,
    ) -> CpuMatrix:
        bias = torch.zeros(len(weight)) if bias is None else bias
        if gated:
            weight, bias = (
                torch.unflatten(part, 0, (2, -1, LANES)).transpose(0, 1).flatten(0, 2)
                for part in (weight, bias)
            )
        weights = store_weights(weight, self._arena, self.kernels.pack)
        bias = self.constant(torch.nn.functional.pad(bias, (0, -len(bias) % PANEL)))
        return CpuMatrix(weights, bias, _ACTIVATIONS[activation], gated)

    def constant(self, values: Tensor) -> Tensor:
        return values.to(torch.float32, memory_format=torch.contiguous_format, copy=True)

    def buffer(self, rows: int, width: int, *, precise: bool = False) -> Tensor:
        # Room for whole panels, and an odd number of cache lines, so that rows spread over the cache's sets.
        stride = width + -width % PANEL + LANES
        return torch.from_numpy(allocate((rows, stride), np.float32, huge=True))[:, :width]

    def affordable_pages(self, shape: CacheShape) -> int:
        size = min(usable_memory() // 4, _MOST_CACHE_BYTES)
        if (mappable := mappable_memory()) is not None:
            size = min(size, mappable // 3)  # buffers, threads and the weights of an update are yet to come
        return size // page_bytes(shape)

    def cache(self, shape: CacheShape, pages: int) -> CpuCache:
        self.team.reserve_scratch(attention.scratch_floats(shape))
        return CpuCache(shape, pages)

    def program(self, cache: CpuCache, rows: int) -> CpuProgram:
        return CpuProgram(self.kernels, self.team, cache)

    def select(self, logits: Tensor, table: PickTable) -> PickResults:
        count = len(table.picks)
        results, top = np.zeros(count, RESULT), np.zeros(table.top_total, TOP)
        named, unedited = np.zeros(len(table.named_ids), np.float32), np.empty(len(table.edits), np.float32)
        arrays = (table.picks, table.edits, table.masks, table.named_ids, results, top, named, unedited)
        places = (address(array) if array.size else 0 for array in arrays)
        self._select_job[0] = (count, logits.data_ptr(), logits.stride(0), logits.shape[1], *places)
        self.team.run(self._select_task)
        return PickResults(results, top, named)

    def collect(self, selections: Sequence[PickResults]) -> list[PickResults]:
        return list(selections)
