"""Between two tasks, the team rests while the ranks exchange what they have computed."""

from collections.abc import Sequence

import torch

from logitline_worker.backends.cpu.kernel import Kernel
from logitline_worker.backends.cpu.program import Program
from logitline_worker.backends.group.ops import Gather, OwnColumns
from logitline_worker.backends.interface import Span
from logitline_worker.graph.values import Value


def _record(program: Program, op: Gather, out: Value) -> None:
    parts, own, whole = op.parts, program[op.x], program[out]
    if isinstance(parts, OwnColumns):
        program.add_columns(parts, own, whole)
        return

    def join(spans: Sequence[Span]) -> None:
        tokens = torch.tensor([token for span in spans for token in span.tokens])
        parts.join(own[: len(tokens)], whole[: len(tokens)], tokens)

    program.add_pause(join)


KERNELS: list[Kernel] = []
RECORDERS = {Gather: _record}
