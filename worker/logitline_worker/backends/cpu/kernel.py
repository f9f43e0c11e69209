"""A kernel, and the record that holds its arguments."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class Kernel:
    function: Callable[..., None]  # (job, rows, item, scratch)
    job: np.dtype[Any]
    arguments: tuple[Any, ...] = ()  # Numba's types of those after the job, for one that other kernels call


def job_type(integers: str, reals: str = "", **records: np.dtype[Any]) -> np.dtype[Any]:
    """Names are separated by spaces. An address is an integer."""
    scalars = [(name, "i8") for name in integers.split()] + [(name, "f8") for name in reals.split()]
    return np.dtype([*records.items(), *scalars])


def pack(kind: np.dtype[Any], /, **arguments: Any) -> NDArray[Any]:
    """A record with every field given by name, since a wrong integer would corrupt memory in silence.

    An array stands for its address, and None for 0. Where the record has NAME_stride, that is the array's.
    """
    return np.array([_fields(kind, arguments)], kind)


def _fields(kind: np.dtype[Any], arguments: dict[str, Any]) -> tuple[Any, ...]:
    names, given = kind.names or (), {}
    for name, value in arguments.items():
        stride = None
        if isinstance(value, dict):
            value = _fields(kind[name], value)
        elif isinstance(value, np.ndarray):
            stride, value = value.strides[0] // value.itemsize, value.ctypes.data
        elif isinstance(value, Tensor):
            stride, value = value.stride(0), value.data_ptr()
        elif value is None:  # which NumPy spreads over a whole record
            value = stride = 0
        given[name] = value
        if stride is not None and f"{name}_stride" in names:
            given.setdefault(f"{name}_stride", stride)
    if wrong := given.keys() ^ names:
        raise TypeError(f"a kernel's arguments lack, or should not have, {', '.join(sorted(wrong))}")
    return tuple(given[name] for name in names)
