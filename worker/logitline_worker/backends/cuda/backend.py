"""The kernel interface on an NVIDIA GPU."""

from collections.abc import Callable, Sequence

import torch
import triton
from torch import Tensor

from logitline_worker.backends.cuda.cache import CudaCache, page_bytes
from logitline_worker.backends.cuda.device import open_device, room_for
from logitline_worker.backends.cuda.matmul import CudaMatrix, agreeing_tiles
from logitline_worker.backends.cuda.program import CudaProgram
from logitline_worker.backends.cuda.select import Selected, collect, select
from logitline_worker.backends.interface import Activation, CacheShape
from logitline_worker.backends.picks import PickResults, PickTable
from logitline_worker.graph.state import PAGE_SIZE

# Raise it with any change to an order of operations, here or in the sampler.
_VERSION = 1
# For activations, logits and graphs, which exist twice over while new weights are loaded.
_WORKING_BYTES = 3 << 30
# The pool's bookkeeping is on the host, and a small model would fill a GPU with millions of pages.
_MOST_PAGES = (1 << 22) // PAGE_SIZE
_LOGIT_ROWS = 132


class CudaBackend:
    step_tokens = 1024
    cheap_rows = 32

    def __init__(self, device: str, dtype: str | None, report: Callable[[str], None]) -> None:
        self.device = open_device(device)
        dtype = dtype or "bfloat16"
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.identity = f"cuda-{_VERSION} {dtype} {self.device.architecture} triton-{triton.__version__}"
        self.compilations = 0
        self._report = report
        self._weight_bytes = 0
        triton.knobs.runtime.jit_cache_hook = self._note_compilation
        self._tiles = agreeing_tiles(self.dtype, self.device.place)

    def logit_rows(self, vocabulary: int) -> int:
        return _LOGIT_ROWS

    def matrix(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        activation: Activation | None = None,
        gated: bool = False,
    ) -> CudaMatrix:
        # Widening is lossless, so float32 leaves it to the kernels and reads half the bytes.
        weight = self._take(weight, weight.dtype if self.dtype == torch.float32 else self.dtype)
        self._weight_bytes += weight.nbytes
        return CudaMatrix(weight, None if bias is None else self.constant(bias), activation, gated)

    def constant(self, values: Tensor) -> Tensor:
        return self._take(values, torch.float32)

    def buffer(self, rows: int, width: int, *, precise: bool = False) -> Tensor:
        dtype = torch.float32 if precise else self.dtype
        with room_for("a step's activations: lower --step-tokens or --kv-tokens"):
            # Aligned rows let the kernels load 16 bytes at a time.
            return torch.empty(rows, width + -width % 16, dtype=dtype, device=self.device.place)[:, :width]

    def affordable_pages(self, shape: CacheShape) -> int:
        free = self.device.free_bytes()
        free -= min(_WORKING_BYTES, free // 2)
        # An update loads new weights beside the old. Room is left if it costs at most half the cache.
        if 2 * self._weight_bytes <= free:
            free -= self._weight_bytes
        return min(free // page_bytes(shape, self.dtype), _MOST_PAGES)

    def cache(self, shape: CacheShape, pages: int) -> CudaCache:
        with room_for(f"a KV cache of {pages * PAGE_SIZE} tokens: lower --kv-tokens or --context"):
            return CudaCache(shape, pages, self.dtype, self.device.place)

    def program(self, cache: CudaCache, rows: int) -> CudaProgram:
        with room_for("a step's attention: lower --step-tokens or --kv-tokens"):
            return CudaProgram(self.device, self._tiles, cache, rows)

    def select(self, logits: Tensor, table: PickTable) -> Selected:
        return select(logits, table)

    def collect(self, selections: Sequence[Selected]) -> list[PickResults]:
        return collect(selections)

    def _take(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        with room_for("the weights (an update needs room for the old and the new: lower --kv-tokens)"):
            return values.to(self.device.place, dtype).contiguous()

    def _note_compilation(self, *, fn: triton.runtime.jit.JitFunctionInfo, **details: object) -> None:
        self.compilations += 1
        self._report(f"preparing CUDA kernel {self.compilations} ({fn.name.lstrip('_')})")
