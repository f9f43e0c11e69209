"""The back end on the CPU."""

import copy
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from logitline_protocol.engine import LoadError
from logitline_protocol.machine import mappable_memory, resident_memory, usable_memory
from logitline_worker.backends.cpu import select
from logitline_worker.backends.cpu.adapters import CpuAdapter
from logitline_worker.backends.cpu.build import Kernels
from logitline_worker.backends.cpu.cache import CpuCache, unit_bytes
from logitline_worker.backends.cpu.integers.record import KERNELS as INTEGER_KERNELS
from logitline_worker.backends.cpu.integers.strips import strip_bytes
from logitline_worker.backends.cpu.kernel import pack
from logitline_worker.backends.cpu.memory import address
from logitline_worker.backends.cpu.model import RECORDERS, CpuModel, kernels_for
from logitline_worker.backends.cpu.program import Holdings, buffer
from logitline_worker.backends.cpu.simd import LANES
from logitline_worker.backends.cpu.team import Team
from logitline_worker.backends.cpu.weights import stored_bytes
from logitline_worker.backends.interface import Capacity
from logitline_worker.backends.passes import Layout, Passes, refuse_missing, refuse_ragged, split
from logitline_worker.backends.picks import RESULT, TOP, PickResults, PickTable
from logitline_worker.graph.adapters import Delta, Site
from logitline_worker.graph.values import Graph
from logitline_worker.graph.weight import Weight

_MOST_CACHE_BYTES = 4 << 30
_OWN_BYTES = 500 << 20  # of a worker without weights and cache


class CpuBackend:
    slots = 64
    step_tokens = 264
    share_beside_streams = 0.25
    cheap_rows = 8
    attended = 2**16
    trial_tokens = 0
    compiles_aside = True
    takes_adapters = True

    def __init__(
        self, threads: int, report: Callable[[str], None], dtype: str = "float32", ranks_here: int = 1
    ) -> None:
        """`ranks_here` are the processes of its group that divide this machine's memory."""
        self._ranks_here = ranks_here
        self._dtype = dtype
        self.kernels = Kernels(report, [select.KERNEL])
        self.team = Team(threads, self.kernels.lead, self.kernels.help)
        self.team.reserve_scratch(select.SCRATCH_FLOATS)
        self._select_job = np.zeros(1, select.KERNEL.job)
        job = address(self._select_job)
        self._select_task = np.array([[self.kernels.address(select.KERNEL), job, 0, job, 1]], np.int64)

    @property
    def identity(self) -> str:
        # Raise the number with any change to an order of operations, here or in the sampler.
        return f"cpu-1 {self._dtype}"

    @property
    def compilations(self) -> int:
        return self.kernels.counter.count

    def for_drafts(self, quantized: bool) -> "CpuBackend":
        # A few rows wait for their weights, and float32 keeps floats in fewer bytes than int16 does.
        twin = copy.copy(self)
        twin._dtype = "int16" if quantized else "float32"
        return twin

    def prepare(self, graph: Graph) -> Passes:
        passes = split(graph, frees_windows=True)
        refuse_missing(passes, RECORDERS, "the CPU back end")
        refuse_ragged(graph, LANES)
        return passes

    def bytes_of(self, layout: Layout) -> Capacity:
        return unit_bytes(layout)

    def cache_bytes(self, graph: Graph) -> int:
        # At an update, the process still has the old weights.
        integral, memory = self._integral(graph), usable_memory() // self._ranks_here
        weights = sum((strip_bytes if each in integral else stored_bytes)(each) for each in graph.weights)
        taken = max(resident_memory(), _OWN_BYTES)
        free = memory - taken
        if weights > free:
            raise LoadError(
                f"this model's weights take {weights / 2**30:.1f} GiB, which does not fit the "
                f"{memory / 2**30:.1f} GiB of memory here, of which the worker has {taken / 2**30:.1f}"
            )
        size = min(memory // 4, _MOST_CACHE_BYTES // self._ranks_here, (free - weights) * 3 // 4)
        if (mappable := mappable_memory()) is not None:
            # Buffers, threads and the weights of an update are yet to come.
            size = min(size, max(mappable - weights, 0) // 3)
        return size

    def cache(self, layout: Layout, capacity: Capacity) -> CpuCache:
        return CpuCache(layout, capacity)

    def compile(
        self, passes: Passes, cache: CpuCache, rows: int, context: int, progress: Callable[[float], None]
    ) -> CpuModel:
        return CpuModel(passes, self.holdings(passes, cache, context), rows, progress)

    def holdings(self, passes: Passes, cache: CpuCache, context: int) -> Holdings:
        """With the kernels that these passes need."""
        integral = self._integral((passes.read or passes.extend)[-1].out.graph)
        self.kernels.load([*kernels_for(passes), *(INTEGER_KERNELS if integral else ())])
        return Holdings(self.kernels, self.team, cache, context, integral)

    def hold_adapter(self, sites: Sequence[Site], deltas: Sequence[Sequence[Delta]]) -> CpuAdapter:
        return CpuAdapter(sites, deltas)

    def buffer(self, rows: int, width: int) -> Tensor:
        return buffer(rows, width)

    def select(self, logits: Tensor, table: PickTable) -> PickResults:
        count = len(table.picks)
        results, top = np.zeros(count, RESULT), np.zeros(table.top_total, TOP)
        named, unedited = np.zeros(len(table.named_ids), np.float32), np.empty(len(table.edits), np.float32)
        asked = {name: getattr(table, name) for name in ("picks", "edits", "masks", "named_ids")}
        found = {"results": results, "top": top, "named_logprobs": named, "unedited": unedited}
        self._select_job[:] = pack(
            select.KERNEL.job, count=count, logits=logits, size=logits.shape[1], **asked, **found
        )
        self.team.run(self._select_task)
        return PickResults(results, top, named)

    def collect(self, selections: Sequence[PickResults]) -> list[PickResults]:
        return list(selections)

    def _integral(self, graph: Graph) -> set[Weight]:
        """A quantized model keeps exactly its values, so its few float matrices are not rounded."""
        weights = graph.weights if self._dtype == "int16" else set()
        return {each for each in weights if each.is_quantized} or weights
