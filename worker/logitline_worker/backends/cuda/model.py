"""A graph's two passes, each with its own buffers."""

from collections.abc import Callable, Sequence

from torch import Tensor

from logitline_worker.backends.cuda.holdings import Holdings, buffer
from logitline_worker.backends.cuda.passes import value_types
from logitline_worker.backends.cuda.recorder import Recorder
from logitline_worker.backends.interface import Span
from logitline_worker.backends.passes import Passes, share_buffers
from logitline_worker.graph.values import Node, Value


class CudaModel:
    read_rows = 256  # a row for each of the default slots, so that a step reads the last layer once

    def __init__(
        self, passes: Passes, holdings: Holdings, rows: int, progress: Callable[[float], None]
    ) -> None:
        nodes = [*passes.extend, *passes.read]
        logits, types = nodes[-1].out, value_types(nodes, holdings.dtype)
        kinds = {out.base: (out.width, types[out.base]) for _, out in nodes}

        def buffers(
            own: list[Node], count: int, entering: list[Value], leaving: list[Value]
        ) -> dict[int, Tensor]:
            homes = share_buffers(own, entering, leaving, kinds.__getitem__)
            made = {home: buffer(count, *kinds[home], holdings.device.place) for home in set(homes.values())}
            return {base: made[home] for base, home in homes.items()}

        extend = Recorder(holdings, passes.extend, rows, buffers(passes.extend, rows, [], passes.stashed))
        # The logits' second half is for what custom processors make of the first.
        doubled = buffers(passes.read, 2 * self.read_rows, passes.stashed, [logits])
        read = Recorder(holdings, passes.read, self.read_rows, doubled)
        read.stash(passes.stashed, restore=True)
        for place, node in enumerate(nodes):
            progress(place / len(nodes))
            (extend if place < len(passes.extend) else read).record(node)
        extend.stash(passes.stashed, restore=False)
        self._extend, self._read = extend.program, read.program
        self._logits: Tensor = read[logits]

    def extend(self, spans: Sequence[Span]) -> None:
        self._extend.run(spans)

    def read(self, spans: Sequence[Span]) -> Tensor:
        self._read.run(spans)
        return self._logits
