"""One pass as a list of launches, so that it is one launch of a CUDA graph.

There is a CUDA graph for each power of two of rows, with and without adapters. Its grids cover that many
rows, and the kernels leave out those that a run does not have.
"""

from collections.abc import Callable, Sequence

from logitline_worker.backends.cuda.device import Device, Work
from logitline_worker.backends.cuda.launch import by_rows
from logitline_worker.backends.cuda.rows import Rows
from logitline_worker.backends.interface import Span


class CudaProgram:
    def __init__(self, device: Device, capacity: int, tile_rows: int) -> None:
        self.rows, self._device = Rows(capacity, tile_rows, device.place), device
        self._sizes = [1 << power for power in range((capacity - 1).bit_length())] + [capacity]
        self._launches: dict[tuple[int, bool], list[Work]] = {
            (size, adapted): [] for size in self._sizes for adapted in (False, True)
        }
        self._graphs: dict[tuple[int, bool], Work] = {}

    def add(self, launch_for: Callable[[int], Work | None], *, adapted: bool | None = None) -> None:
        """To the runs that have adapters, to those that have none, or to both."""
        for size in self._sizes:
            if launch := launch_for(size):
                for kind in (False, True) if adapted is None else (adapted,):
                    self._launches[size, kind].append(launch)

    def add_by_rows(self, kernel: object, vectors: int, width: int, /, **arguments: object) -> None:
        """For a kernel over `vectors` vectors a row, each `width` long."""
        self.add(lambda size: by_rows(kernel, size * vectors, width, rows=self.rows.numbers, **arguments))

    def run(self, spans: Sequence[Span]) -> None:
        if not self._graphs:
            # There are no rows yet, so whatever runs now changes nothing.
            self._graphs = {kind: self._device.record(each) for kind, each in self._launches.items()}
        count = self.rows.fill(spans)
        self._graphs[min(size for size in self._sizes if size >= count), self.rows.is_adapted]()
