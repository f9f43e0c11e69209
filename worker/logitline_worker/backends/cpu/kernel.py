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
    record, unset = np.zeros(1, kind), set(kind.names or ())
    for name, value in arguments.items():
        unset.remove(name)
        stride = f"{name}_stride"
        if value is None and kind[name].names:  # a whole record of zeros
            continue
        if isinstance(value, dict):
            value = pack(kind[name], **value)
        elif isinstance(value, Tensor | np.ndarray | None):
            array = value.numpy() if isinstance(value, Tensor) else value
            value = 0 if array is None else array.ctypes.data
            if stride in unset and stride not in arguments:
                record[stride] = 0 if array is None else array.strides[0] // array.itemsize
                unset.remove(stride)
        record[name] = value
    if unset:
        raise TypeError(f"a kernel's arguments lack {', '.join(sorted(unset))}")
    return record
