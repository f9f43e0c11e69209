"""Compile kernels, or load them from the cache on disk."""

import ctypes
import hashlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

import numba
from llvmlite.binding import get_host_cpu_name
from numba import types
from numba.core import event

from logitline_protocol.engine import LoadError
from logitline_worker.backends.cpu import team, weights
from logitline_worker.backends.cpu.host import FEATURES, WIDE_REGISTERS
from logitline_worker.backends.cpu.kernel import Kernel, pack
from logitline_worker.backends.cpu.memory import address
from logitline_worker.backends.cpu.rows import ROWS
from logitline_worker.backends.cpu.simd import OPTIONS

Function = Callable[..., None]
_ALONE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)

# What Python calls by itself, with each one's signature and options.
_CALLED: dict[Function, tuple[str, dict[str, Any]]] = {
    weights.pack_panels: (weights.PACK_SIGNATURE, {}),
    team.lead: (team.LEAD_SIGNATURE, OPTIONS),
    team.help_out: (team.HELP_SIGNATURE, OPTIONS),
}


class CompilationCounter(event.Listener):  # type: ignore[misc]
    count = 0

    def on_start(self, compilation: Any) -> None:
        self.count += 1

    def on_end(self, compilation: Any) -> None:
        pass


def _cache_folder() -> Path:
    """Numba notices changes only in a function's own file, so the name covers all that kernels read."""
    package = Path(__file__).parents[2]
    sources = [
        *sorted(Path(__file__).parent.rglob("*.py")),
        package / "backends/interface.py",
        package / "backends/picks.py",
        package / "graph/quantized.py",
        package / "graph/state.py",
    ]
    # Numba keeps a copy for each of these. With a folder for each, a full folder is a usable one.
    installation = (package, sys.version, numba.__version__)
    target = (*installation, numba.config.CPU_NAME or get_host_cpu_name(), sorted(FEATURES), WIDE_REGISTERS)
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + repr(target).encode())
    return (
        Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        / "logitline"
        / digest.hexdigest()[:16]
    )


class Kernels:
    """Each has one fixed signature, so no request can cause another compilation."""

    def __init__(self, report: Callable[[str], None], first: Iterable[Kernel]) -> None:
        self.counter = CompilationCounter()
        event.register("numba:compile", self.counter)
        self._folder, self._report = _use_cache_folder(), report
        self._compiled: dict[Function, Any] = {}
        self._load([*_CALLED, *(kernel.function for kernel in first)])
        self.pack, self.lead, self.help = (self._compiled[function] for function in _CALLED)

    def load(self, kernels: Iterable[Kernel]) -> None:
        self._load([kernel.function for kernel in kernels if kernel.function not in self._compiled])

    def address(self, kernel: Kernel) -> int:
        found: int = self._compiled[kernel.function].address
        return found

    def run(self, kernel: Kernel, /, **arguments: Any) -> None:
        """In this thread, one that needs neither rows nor scratch."""
        job = pack(kernel.job, **arguments)
        _ALONE(self.address(kernel))(address(job), 0, 0, 0)

    def _load(self, functions: list[Function]) -> None:
        """Another process does any compiling, because the compiler keeps some 70 MB for good."""
        if new := [each for each in functions if not any(self._folder.glob(f"*/*.{each.__name__}-*.nbi"))]:
            # If compiling fails there, the kernels are compiled here, where the error is seen.
            with subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    __name__,
                    *(f"{each.__module__}:{each.__name__}" for each in new),
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
            ) as compiler:
                for name in compiler.stdout or ():
                    self._report(f"compiling kernels for this processor, once: {name.rstrip()}")
        self._compiled |= {function: _compile(function) for function in functions}


def _use_cache_folder() -> Path:
    folder = _cache_folder()
    try:
        # Numba would quietly use a folder of its own choice, and later load stale kernels from it.
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise LoadError(
            f"kernels cannot be kept in {folder} ({error.strerror}): set XDG_CACHE_HOME to a writable folder"
        ) from None
    os.environ["NUMBA_CACHE_DIR"] = str(folder)
    numba.config.reload_config()
    return folder


def _compile(function: Function) -> Any:
    if function in _CALLED:
        signature, options = _CALLED[function]
        return numba.njit(signature, cache=True, nogil=True, **options)(function)
    [kernel] = (each for each in sys.modules[function.__module__].KERNELS if each.function is function)
    of_a_task = numba.from_dtype(ROWS), types.int64, types.CPointer(types.float32)
    signature = types.void(numba.from_dtype(kernel.job), *(kernel.arguments or of_a_task))
    return numba.cfunc(signature, cache=True, **OPTIONS)(function)


if __name__ == "__main__":
    _use_cache_folder()
    for module, name in (argument.split(":") for argument in sys.argv[1:]):
        print(name, flush=True)
        _compile(getattr(import_module(module), name))
