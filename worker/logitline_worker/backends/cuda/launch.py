"""A kernel with its arguments bound.

Triton compiles a kernel again for an integer that becomes 1 or a multiple of 16, or a pointer with
another alignment. So the model's launches never change: what varies between steps is in `Rows`.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import triton
from torch import Tensor

# In a kernel that treats each row by itself, narrow rows share a program up to this many values.
_PROGRAM_VALUES = 2048


class Launch:
    def __init__(self, kernel: Any, grid: tuple[int, ...], /, **arguments: object) -> None:
        self._kernel, self._grid, self._arguments = kernel, grid, arguments

    def __call__(self) -> None:
        # Left free, the compiler may fuse a product into a sum in one place of a tile and not in another.
        self._kernel[self._grid](**self._arguments, enable_fp_fusion=False)


class CompilationCounter:
    def __init__(self) -> None:
        self.count = 0
        self.report: Callable[[str], None] = lambda line: None

    def __call__(self, *, fn: triton.runtime.jit.JitFunctionInfo, **details: object) -> None:
        self.count += 1
        self.report(f"preparing CUDA kernel {self.count} ({fn.name.lstrip('_')})")


@cache
def compilation_counter() -> CompilationCounter:
    """All back ends of a process have the same, since Triton has one hook."""
    counter = triton.knobs.runtime.jit_cache_hook = CompilationCounter()
    return counter


def strided(**buffers: Tensor | None) -> dict[str, Any]:
    """Each buffer under its name, and the distance between its rows under NAME_stride."""
    strides = {f"{name}_stride": None if each is None else each.stride(0) for name, each in buffers.items()}
    return buffers | strides


def by_rows(kernel: Any, count: int, width: int, /, **arguments: object) -> Launch:
    """Over `count` rows of `width` values, in tiles of ROWS by COLUMNS that depend on `width` alone."""
    columns = triton.next_power_of_2(width)
    rows = max(_PROGRAM_VALUES // columns, 1)
    arguments |= {"WIDTH": width, "ROWS": rows, "COLUMNS": columns, "num_warps": 4 if rows > 1 else 8}
    return Launch(kernel, (triton.cdiv(count, rows),), **arguments)
