"""Runs the CUDA back end in Triton's interpreter, made to compute as a GPU does where the difference matters.

TRITON_INTERPRET=1 python -m tests.support.interpreter MODULE [ARGUMENTS]

As it comes, it truncates to bfloat16 where a GPU rounds, multiplies bfloat16's bits as if they were
integers, leaves the order of a dot's sum to BLAS, and warns of every infinity.
"""

import runpy
import sys
from functools import cache, partial

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle, interpreter_builder

from logitline_worker.backends.cuda import backend
from logitline_worker.backends.cuda.device import run_all

_INSTRUCTION_DEPTH = 16  # products that a tensor core adds to its accumulator at once


class Interpreter:
    place = torch.device("cpu")
    architecture = "interpreter"
    programs = 3

    def free_bytes(self):
        return 1 << 30

    def record(self, launches):
        return partial(run_all, launches)


@cache
def use_interpreter():
    """For the rest of this process, if it was started under TRITON_INTERPRET=1."""
    if not triton.knobs.runtime.interpret:
        return
    backend.open_device = lambda name: Interpreter()
    backend.CudaBackend.trial_tokens = 0  # it would take minutes for each worker
    interpreter_builder.cast_impl = _cast
    interpreter_builder.create_dot = _dot
    GridExecutor.__call__ = np.errstate(all="ignore")(GridExecutor.__call__)
    # Most of its time would go to overflow checks whose result it drops, and to patching the language
    # anew on every call. It patches the modules that a function can see: here `tl`, and `tl.core`.
    interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    for function in _cast, tl.sum.fn:
        interpreter._patch_lang(function)
    interpreter._patch_lang = lambda function: interpreter._LangPatchScope()
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())  # Triton 3.6's fails on a new NumPy
    _work_out_each_type_once()


def _work_out_each_type_once():
    """Half of the remaining time would go to deriving the same few shapes and types for every value."""
    init_block, init_tensor, numpy_type = (
        tl.block_type.__init__,
        tl.tensor.__init__,
        interpreter._get_np_dtype,
    )
    blocks, tensors, numpy_types = {}, {}, {}

    def block(self, element, shape):
        key = element.name, *shape
        if key not in blocks:
            init_block(self, element, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            init_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle)

    def known_numpy_type(type):
        if type.name not in numpy_types:
            numpy_types[type.name] = numpy_type(type)
        return numpy_types[type.name]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = block, tensor, known_numpy_type


def _values(handle):
    data = handle.data
    return (data.astype(np.uint32) << 16).view(np.float32) if handle.dtype.scalar == tl.bfloat16 else data


def _cast(source, target):
    if target.scalar == tl.bfloat16:
        return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
    if source.dtype.scalar == tl.bfloat16:
        source = TensorHandle(_values(source), tl.float32)
    return InterpreterBuilder.cast_impl(interpreter_builder, source, target)


def _dot(left, right, accumulator, *options):
    lefts, rights, total = (
        _values(left).astype(np.float64),
        _values(right).astype(np.float64),
        accumulator.data,
    )
    for start in range(0, len(rights), _INSTRUCTION_DEPTH):
        step = slice(start, start + _INSTRUCTION_DEPTH)
        total = (total + lefts[:, step] @ rights[step]).astype(np.float32)
    return TensorHandle(total, tl.float32)


if __name__ == "__main__":
    use_interpreter()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
