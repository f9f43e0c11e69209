"""Where the kernels run."""

import gc
import os
import re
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
# Later ones multiply with other instructions, in whose loops Triton 3.4 to 3.7 have had races.
_NEWEST = (9, 0)
ALLOW_NEWER = "LOGITLINE_ALLOW_NEWER_GPU"


class Device(Protocol):
    place: torch.device
    architecture: str
    programs: int  # enough to keep it busy

    def free_bytes(self) -> int: ...

    def record(self, launches: Sequence[Work]) -> Work:
        """A cheap way to repeat `launches`, which may be run once now."""


class Gpu:
    def __init__(self, name: str) -> None:
        with warnings.catch_warnings(action="ignore"):  # about the driver, over several lines
            count = torch.cuda.device_count() if torch.cuda.is_available() else 0
            if not count:
                raise LoadError(f"--device {name} needs an NVIDIA GPU, and {_why_none()}")
        index = int(name.partition(":")[2] or 0)
        if index >= count:
            raise LoadError(f"there is no {name}: the last visible GPU is cuda:{count - 1}")
        gpu = torch.cuda.get_device_properties(index)
        self.architecture = f"sm_{gpu.major}{gpu.minor}"
        if (gpu.major, gpu.minor) < _OLDEST:
            raise LoadError(
                f"{name} ({gpu.name}) is {self.architecture}, and the kernels need sm_80 or later"
            )
        if (gpu.major, gpu.minor) > _NEWEST and os.environ.get(ALLOW_NEWER) != "1":
            raise LoadError(
                f"{name} ({gpu.name}) is {self.architecture}, and above sm_90 Triton's products have been "
                f"reported to differ from run to run: set {ALLOW_NEWER}=1 to use it all the same"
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
        # By default, a call of CUDA by any other thread would spoil the capture too.
        with _collector_paused(), torch.cuda.graph(graph, capture_error_mode="thread_local"):
            run_all(launches)
        return graph.replay


def _why_none() -> str:
    if not torch.version.cuda:
        return f"torch {torch.__version__} is built without CUDA"
    try:
        # It raises what is_available() keeps to itself.
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        text = " ".join(str(error).split())
        if old := re.search(r"too old \(found version (\d+)", text):
            major, minor = divmod(int(old[1]) // 10, 100)
            return (
                f"the driver is too old: it has CUDA {major}.{minor}, and torch {torch.__version__} needs "
                f"{torch.version.cuda}. Update the driver, or install a torch that is built for its CUDA"
            )
        return f"torch says: {text}"
    return "none is visible"


@contextmanager
def _collector_paused() -> Iterator[None]:
    """It may free an old model's CUDA graphs at any moment, which is an error during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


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
