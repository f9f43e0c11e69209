"""Where the kernels run."""

import subprocess
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from logitline_protocol.engine import LoadError

Work = Callable[[], object]

_OLDEST = (8, 0)  # the first with bfloat16 tensor cores


class Device(Protocol):
    place: torch.device
    architecture: str
    programs: int  # enough to keep it busy

    def free_bytes(self) -> int: ...

    def record(self, launches: Sequence[Work]) -> Work:
        """A cheap way to repeat `launches`, which may be run once now."""


class Gpu:
    def __init__(self, name: str) -> None:
        with warnings.catch_warnings(action="ignore"):  # about a missing driver, over several lines
            count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if not count:
            cause = (
                "none is visible"
                if torch.version.cuda
                else f"torch {torch.__version__} is built without CUDA"
            )
            raise LoadError(f"--device {name} needs an NVIDIA GPU, and {cause}")
        index = int(name.partition(":")[2] or 0)
        if index >= count:
            raise LoadError(f"there is no {name}: the last visible GPU is cuda:{count - 1}")
        gpu = torch.cuda.get_device_properties(index)
        self.architecture = f"sm_{gpu.major}{gpu.minor}"
        if (gpu.major, gpu.minor) < _OLDEST:
            raise LoadError(
                f"{name} ({gpu.name}) is {self.architecture}, and the kernels need sm_80 or later"
            )
        torch.cuda.set_device(index)
        try:
            triton.runtime.driver.active.get_current_target()  # builds Triton's launcher
        except (RuntimeError, AssertionError, subprocess.CalledProcessError) as error:
            cause = " ".join(str(error).split())
            raise LoadError(f"Triton needs a C compiler, Python's headers and libcuda: {cause}") from None
        self.place = torch.device("cuda", index)
        self.programs = 16 * gpu.multi_processor_count

    def free_bytes(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.place)[0]

    def record(self, launches: Sequence[Work]) -> Work:
        run_all(launches)  # compiling and loading a kernel cannot be captured
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run_all(launches)
        return graph.replay


def open_device(name: str) -> Device:
    if triton.knobs.runtime.interpret:
        raise LoadError(
            f"--device {name} needs TRITON_INTERPRET unset: Triton's interpreter gives wrong numbers"
        )
    return Gpu(name)


def upload(values: NDArray[Any], place: torch.device) -> Tensor:
    """Does not wait for the GPU. The driver has taken its own copy of unpinned memory when this returns."""
    return torch.from_numpy(values).to(place, non_blocking=True)


@contextmanager
def room_for(what: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise LoadError(f"the GPU has too little free memory for {what}") from None


def run_all(launches: Sequence[Work]) -> None:
    for launch in launches:
        launch()
