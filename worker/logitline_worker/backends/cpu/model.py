"""A graph's two passes, recorded from the files in ops/."""

import pkgutil
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from torch import Tensor

from logitline_worker.backends.cpu import ops
from logitline_worker.backends.cpu.kernel import Kernel
from logitline_worker.backends.cpu.ops import rowwise
from logitline_worker.backends.cpu.ops.attention import tile_rows
from logitline_worker.backends.cpu.program import Holdings, Program
from logitline_worker.backends.cpu.rows import ROW_BLOCK
from logitline_worker.backends.interface import Span
from logitline_worker.backends.passes import Passes, share_buffers
from logitline_worker.graph.values import Node, Op, Value

_LOGIT_BYTES = 40 << 20
_FILES = [import_module(f"{ops.__name__}.{module.name}") for module in pkgutil.iter_modules(ops.__path__)]
RECORDERS: dict[type[Op], Callable[[Program, Any, Value], None]] = {
    kind: record for file in _FILES for kind, record in file.RECORDERS.items()
}


def kernels_for(passes: Passes) -> list[Kernel]:
    """Only these are compiled, so a dense model does not wait for those of experts."""
    kinds = {type(node.op) for node in (*passes.extend, *passes.read)}
    files = [file for file in _FILES if file is rowwise or kinds.intersection(file.RECORDERS)]
    return [kernel for file in files for kernel in file.KERNELS]


class CpuModel:
    def __init__(
        self, passes: Passes, holdings: Holdings, rows: int, progress: Callable[[float], None]
    ) -> None:
        nodes = [*passes.extend, *passes.read]
        logits, made = nodes[-1].out, nodes[-1].out.graph.nodes
        self.read_rows = min(max(_LOGIT_BYTES // (4 * logits.width), 1), ROW_BLOCK)
        tile = tile_rows(node.op for node in nodes)

        def program(own: list[Node], capacity: int, entering: list[Value], leaving: list[Value]) -> Program:
            homes = share_buffers(own, entering, leaving, lambda base: made[base].out.width)
            return Program(holdings, capacity, homes, tile)

        self._extend = program(passes.extend, rows, [], passes.stashed)
        # The logits' second half is for what custom processors make of the first.
        self._read = program(passes.read, 2 * self.read_rows, passes.stashed, [logits])
        rowwise.record_stash(self._read, passes.stashed, restore=True)
        for place, (op, out) in enumerate(nodes):
            progress(place / len(nodes))
            RECORDERS[type(op)](self._extend if place < len(passes.extend) else self._read, op, out)
        rowwise.record_stash(self._extend, passes.stashed, restore=False)
        self._logits: Tensor = self._read[logits]
        holdings.seal()

    def extend(self, spans: Sequence[Span]) -> None:
        # Rows that are neighbours read their adapter once. All ranks of a group must find the same order.
        places: dict[int, int] = {}
        self._extend.run(sorted(spans, key=lambda span: places.setdefault(id(span.adapter), len(places))))

    def read(self, spans: Sequence[Span]) -> Tensor:
        self._read.run(spans)
        return self._logits
