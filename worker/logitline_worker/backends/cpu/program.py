"""One pass as a list of tasks, so that it is one compiled call. Each op adds its own."""

from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from logitline_worker.backends.cpu.build import Kernels
from logitline_worker.backends.cpu.cache import CpuCache
from logitline_worker.backends.cpu.integers.packing import store_strips
from logitline_worker.backends.cpu.integers.strips import Strips
from logitline_worker.backends.cpu.kernel import Kernel, pack
from logitline_worker.backends.cpu.memory import Arena, address, allocate
from logitline_worker.backends.cpu.rows import Rows
from logitline_worker.backends.cpu.simd import LANES
from logitline_worker.backends.cpu.team import TASK_FIELDS, Team
from logitline_worker.backends.cpu.tile import PANEL
from logitline_worker.backends.cpu.weights import Panels, store_weights
from logitline_worker.backends.group.ops import OwnColumns
from logitline_worker.backends.interface import Span
from logitline_worker.graph.values import Value
from logitline_worker.graph.weight import Weight

Kept = TypeVar("Kept")


def buffer(rows: int, width: int) -> Tensor:
    # Room for whole panels, and an odd number of cache lines, so that rows spread over the cache's sets.
    stride = width + -width % PANEL + LANES
    return torch.from_numpy(allocate((rows, stride), np.float32, huge=True))[:, :width]


def interleaved(gated: Tensor) -> Tensor:
    """Outputs in the order of a gated matrix, whose panels each hold 16 gates and their 16 up projections."""
    return torch.unflatten(gated, 0, (2, -1, LANES)).transpose(0, 1).flatten(0, 2)


class Holdings:
    """What a model's two passes have in common. It keeps all memory that their tasks point to."""

    def __init__(
        self, kernels: Kernels, team: Team, cache: CpuCache, context: int, integral: Container[Weight] = ()
    ) -> None:
        """`integral` are the matrices that go on the integer kernels."""
        self.kernels, self.team, self.cache, self.context = kernels, team, cache, context
        self.integral = integral
        self.arena = Arena()
        self._made: dict[Hashable, Any] = {}

    def seal(self) -> None:
        """Let go of the graph, whose weights may keep a checkpoint's files mapped."""
        self._made, self.integral = dict(enumerate(self._made.values())), ()

    def once(self, key: Hashable, make: Callable[[], Kept]) -> Kept:
        if key not in self._made:
            self._made[key] = make()
        made: Kept = self._made[key]
        return made

    def panels(self, weight: Weight, *, gated: bool = False) -> Panels | Strips:
        def store() -> Panels | Strips:
            if weight in self.integral:
                parts = weight.quantized() if weight.is_quantized else [weight.read()]
                return store_strips(parts, self.arena, self.kernels.run, gated=gated)
            values = weight.read()
            return store_weights(interleaved(values) if gated else values, self.arena, self.kernels.pack)

        return self.once((weight, gated), store)

    def constant(self, weight: Weight | None) -> Tensor | None:
        """A small weight, as float32."""
        if weight is None:
            return None
        return self.once(
            (weight, "constant"),
            lambda: weight.read().to(torch.float32, memory_format=torch.contiguous_format, copy=True),
        )


class Program:
    def __init__(self, holdings: Holdings, capacity: int, homes: dict[int, int], tile_rows: int) -> None:
        """`capacity` is the most rows of a run, and `homes` says which values have the same buffer."""
        self.holdings, self.capacity = holdings, capacity
        self.rows = Rows(tile_rows)
        self.tasks = self._adapted_tasks = np.empty((0, TASK_FIELDS), np.int64)
        self._homes = homes
        # What Python does within a run, after so many tasks of a run without adapters, and of one with them.
        self._pauses: list[tuple[tuple[int, int], Callable[[Sequence[Span]], None]]] = []
        self._referenced: list[object] = []  # tasks hold bare addresses

    def __getitem__(self, value: Value | None) -> Any:
        """Its buffer, or None for none."""
        if value is None:
            return None
        home = self._homes[value.base]
        return self.room(home, value.graph.nodes[home].out.width)[:, value.start : value.start + value.width]

    def room(self, name: Hashable, width: int, rows_each: int = 1) -> Tensor:
        """A buffer with so many rows for each of a run's. Equal arguments give the same one."""
        key = id(self), name, width, rows_each
        return self.holdings.once(key, lambda: buffer(self.capacity * rows_each, width))

    def add(self, kernel: Kernel, count: str | NDArray[np.int64], factor: int, /, **arguments: Any) -> None:
        """A task of `count` times `factor` items: a field of the rows, or what an earlier task sets."""
        counter = self.rows.record[count] if isinstance(count, str) else count
        task = self._task(kernel, self.rows.record, counter, factor, arguments)
        self.tasks, self._adapted_tasks = (
            np.vstack([each, task]) for each in (self.tasks, self._adapted_tasks)
        )

    def add_for_adapters(
        self, kernel: Kernel, rows: NDArray[Any], count: NDArray[np.int64], /, **arguments: Any
    ) -> None:
        """A task that runs without adapters leave out, since even an empty one costs the threads a little."""
        self._adapted_tasks = np.vstack([self._adapted_tasks, self._task(kernel, rows, count, 1, arguments)])

    def add_pause(self, work: Callable[[Sequence[Span]], None]) -> None:
        self._pauses.append(((len(self.tasks), len(self._adapted_tasks)), work))

    def add_columns(self, columns: OwnColumns, own: Tensor, out: Tensor) -> None:
        """A pause in which the ranks join theirs. The buffers may have several rows for each of a run's."""
        counts, each = self.rows.record["count"], len(own) // self.capacity
        self.add_pause(lambda spans: columns.join(own[: counts[0] * each], out[: counts[0] * each]))

    def run(self, spans: Sequence[Span]) -> None:
        self.rows.fill(spans)
        team, is_adapted, start = self.holdings.team, self.rows.is_adapted, 0
        tasks = self._adapted_tasks if is_adapted else self.tasks
        for ends, work in self._pauses:
            team.run(tasks[start : ends[is_adapted]])
            work(spans)
            start = ends[is_adapted]
        team.run(tasks[start:])

    def _task(
        self,
        kernel: Kernel,
        rows: NDArray[Any],
        count: NDArray[np.int64],
        factor: int,
        arguments: dict[str, Any],
    ) -> list[int]:
        job = pack(kernel.job, **arguments)
        self._referenced += [job, rows, count, arguments]
        return [self.holdings.kernels.address(kernel), address(job), address(rows), address(count), factor]
