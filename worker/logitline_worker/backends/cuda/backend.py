"""The back end on an NVIDIA GPU."""

from collections.abc import Callable, Sequence

import torch
import triton
from torch import Tensor

from logitline_protocol.engine import LoadError
from logitline_worker.backends.cuda.adapters import CudaAdapter
from logitline_worker.backends.cuda.cache import CudaCache, unit_bytes
from logitline_worker.backends.cuda.device import open_device, room_for
from logitline_worker.backends.cuda.holdings import Holdings, buffer, stored_bytes
from logitline_worker.backends.cuda.launch import compilation_counter
from logitline_worker.backends.cuda.matmul import agreeing_tiles
from logitline_worker.backends.cuda.model import CudaModel
from logitline_worker.backends.cuda.passes import prepare
from logitline_worker.backends.cuda.recorder import RECORDERS
from logitline_worker.backends.cuda.select import Selected, collect, select
from logitline_worker.backends.interface import Capacity
from logitline_worker.backends.passes import Layout, Passes, refuse_missing
from logitline_worker.backends.picks import PickResults, PickTable
from logitline_worker.graph.adapters import Delta, Site
from logitline_worker.graph.state import PAGE_SIZE
from logitline_worker.graph.values import Graph

# Raise it with any change to an order of operations, here or in the sampler.
_VERSION = 1
# For activations, logits and graphs, which exist twice over while new weights are loaded.
_WORKING_BYTES = 3 << 30
# The pool's bookkeeping is on the host, and a small model would fill a GPU with millions of pages.
_MOST_PAGES = (1 << 22) // PAGE_SIZE


class CudaBackend:
    slots = 256
    step_tokens = 2048
    share_beside_streams = 0.5
    cheap_rows = 32
    attended = 2**31
    trial_tokens = 2400  # past attention's first round of stripes
    compiles_aside = False  # another thread would disturb the capture of a graph
    takes_adapters = True

    def __init__(self, device: str, dtype: str | None, report: Callable[[str], None]) -> None:
        self.device = open_device(device)
        dtype = dtype or "bfloat16"
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.identity = f"cuda-{_VERSION} {dtype} {self.device.architecture} triton-{triton.__version__}"
        compilation_counter().report = report
        self.tiles = agreeing_tiles(self.dtype, self.device.place)

    @property
    def compilations(self) -> int:
        return compilation_counter().count

    def for_drafts(self, quantized: bool) -> "CudaBackend":
        return self

    def prepare(self, graph: Graph) -> Passes:
        passes = prepare(graph, self.dtype)
        refuse_missing(passes, RECORDERS, "the CUDA back end")
        return passes

    def bytes_of(self, layout: Layout) -> Capacity:
        return unit_bytes(layout, self.dtype)

    def cache_bytes(self, graph: Graph) -> int:
        weights = sum(stored_bytes(weight, self.dtype) for weight in graph.weights)
        free = self.device.free_bytes()
        if weights > free:
            raise LoadError(
                f"this model's weights take {weights / 2**30:.1f} GiB, and the GPU has {free / 2**30:.1f} "
                "GiB free (an update needs room for the old and the new: lower --kv-tokens)"
            )
        free -= weights
        free -= min(_WORKING_BYTES, free // 2)
        # An update loads new weights beside the old. Room is left if it costs at most half the cache.
        if 2 * weights <= free:
            free -= weights
        return min(free, _MOST_PAGES * self.bytes_of(self.prepare(graph).layout).pages)

    def cache(self, layout: Layout, capacity: Capacity) -> CudaCache:
        with room_for(f"a KV cache of {capacity.pages * PAGE_SIZE} tokens: lower --kv-tokens or --context"):
            return CudaCache(layout, capacity, self.dtype, self.device.place)

    def compile(
        self, passes: Passes, cache: CudaCache, rows: int, context: int, progress: Callable[[float], None]
    ) -> CudaModel:
        with room_for("a step's activations: lower --step-tokens or --kv-tokens"):
            return CudaModel(passes, Holdings(self.device, self.tiles, cache, context), rows, progress)

    def hold_adapter(self, sites: Sequence[Site], deltas: Sequence[Sequence[Delta]]) -> CudaAdapter:
        with room_for("this adapter: unload another, or lower --kv-tokens"):
            return CudaAdapter(sites, deltas, self.dtype, self.device.place)

    def buffer(self, rows: int, width: int) -> Tensor:
        return buffer(rows, width, torch.float32, self.device.place)

    def select(self, logits: Tensor, table: PickTable) -> Selected:
        return select(logits, table)

    def collect(self, selections: Sequence[Selected]) -> list[PickResults]:
        return collect(selections)
