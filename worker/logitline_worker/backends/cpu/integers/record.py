"""What an op records when its matrix is strips."""

from typing import Any

import numpy as np
from torch import Tensor

from logitline_worker.backends.cpu.integers import packing
from logitline_worker.backends.cpu.integers.rounding import CHUNK, CHUNK_BYTES, ROUND_ROWS
from logitline_worker.backends.cpu.integers.strips import Strips
from logitline_worker.backends.cpu.integers.sums import LOOK_UP_STRIPS, SUM_STRIPS
from logitline_worker.backends.cpu.integers.tile import TILED
from logitline_worker.backends.cpu.memory import allocate
from logitline_worker.backends.cpu.program import Program

KERNELS = [ROUND_ROWS, SUM_STRIPS, LOOK_UP_STRIPS, *packing.KERNELS]


def record_rounding(program: Program, like: Strips, x: Tensor) -> dict[str, Any]:
    """Gives the fields of an INTEGERS record, but for its strips."""
    rows, width = x.shape
    shape = -(-width // CHUNK), (rows | 1) * CHUNK_BYTES  # an odd number spreads them over the cache's sets
    data = program.holdings.once(
        (id(program), "rounded", shape), lambda: allocate(shape, np.uint8, huge=True)
    )
    rounded = {"width": width, "block": like.tiled.block, "with_sums": like.tiled.has_offsets, "data": data}
    each = rows // program.capacity
    program.add(ROUND_ROWS, "groups", each, rows_each=each, x=x, out=rounded)
    return {
        "kernel": program.holdings.kernels.address(SUM_STRIPS),
        "tiled": TILED.index(like.tiled),
        "x": rounded,
    }
