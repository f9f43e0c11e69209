"""Makes Triton's interpreter compute as a GPU does, where the difference matters.

As it comes, it truncates to bfloat16 where a GPU rounds, multiplies bfloat16's bits as if they were
integers, leaves the order of a dot's sum to BLAS, and warns of every infinity.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle, interpreter_builder

_INSTRUCTION_DEPTH = 16  # products that a tensor core adds to its accumulator at once


@cache
def mend_interpreter() -> None:
    interpreter_builder.cast_impl = _cast
    interpreter_builder.create_dot = _dot
    GridExecutor.__call__ = np.errstate(all="ignore")(GridExecutor.__call__)
    # Most of its time would go to overflow checks whose result it drops, and to patching the language
    # anew on every call. It patches the modules that a function can see: here `tl`, and `tl.core`.
    interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    for function in _cast, tl.sum.fn:
        interpreter._patch_lang(function)
    interpreter._patch_lang = lambda function: interpreter._LangPatchScope()


def _values(handle: Any) -> NDArray[Any]:
    data: NDArray[Any] = handle.data
    return (data.astype(np.uint32) << 16).view(np.float32) if handle.dtype.scalar == tl.bfloat16 else data


def _cast(source: Any, target: Any) -> Any:
    if target.scalar == tl.bfloat16:
        return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
    if source.dtype.scalar == tl.bfloat16:
        source = TensorHandle(_values(source), tl.float32)
    return InterpreterBuilder.cast_impl(interpreter_builder, source, target)


def _dot(left: Any, right: Any, accumulator: Any, *options: object) -> Any:
    lefts, rights, total = (
        _values(left).astype(np.float64),
        _values(right).astype(np.float64),
        accumulator.data,
    )
    for start in range(0, len(rights), _INSTRUCTION_DEPTH):
        step = slice(start, start + _INSTRUCTION_DEPTH)
        total = (total + lefts[:, step] @ rights[step]).astype(np.float32)
    return TensorHandle(total, tl.float32)
