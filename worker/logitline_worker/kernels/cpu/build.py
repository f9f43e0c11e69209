"""Compile every kernel, or load it from the cache on disk."""

import hashlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite.binding import get_host_cpu_name
from numba import types
from numba.core import event

from logitline_protocol.engine import LoadError
from logitline_worker.kernels.cpu import attention, matmul, rowwise, select, team, weights
from logitline_worker.kernels.cpu.host import FEATURES, WIDE_REGISTERS
from logitline_worker.kernels.cpu.rows import ROWS
from logitline_worker.kernels.cpu.simd import OPTIONS

_KERNEL_COUNT = 10


@dataclass(frozen=True)
class Kernel:
    compiled: Any
    job: np.dtype[Any]  # the record that holds its arguments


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
        *sorted(Path(__file__).parent.glob("*.py")),
        package / "kernels/picks.py",
        package / "scheduling/pages.py",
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

    def __init__(self, report: Callable[[str], None]) -> None:
        self.counter = CompilationCounter()
        event.register("numba:compile", self.counter)
        self._folder = _cache_folder()
        self._report, self._started = report, 0
        os.environ["NUMBA_CACHE_DIR"] = str(self._folder)
        numba.config.reload_config()

        self.matmul = self._kernel(matmul.matmul, matmul.MATMUL)
        self.embed = self._kernel(rowwise.embed, rowwise.EMBED)
        self.norm = self._kernel(rowwise.norm_rows, rowwise.NORM_ROWS)
        self.stash = self._kernel(rowwise.stash, rowwise.STASH)
        self.store_kv = self._kernel(attention.store_kv, attention.ATTENTION)
        self.attend = self._kernel(attention.attend, attention.ATTENTION)
        self.select = self._kernel(select.select, select.SELECT)
        self.pack = self._compile(
            weights.pack_panels, numba.njit(weights.PACK_SIGNATURE, cache=True, nogil=True)
        )
        self.lead = self._compile(
            team.lead, numba.njit(team.LEAD_SIGNATURE, cache=True, nogil=True, **OPTIONS)
        )
        self.help = self._compile(
            team.help_out, numba.njit(team.HELP_SIGNATURE, cache=True, nogil=True, **OPTIONS)
        )

    def _kernel(self, function: Callable[..., None], job: np.dtype[Any]) -> Kernel:
        records = numba.from_dtype(job), numba.from_dtype(ROWS)
        signature = types.void(*records, types.int64, types.CPointer(types.float32))
        return Kernel(self._compile(function, numba.cfunc(signature, cache=True, **OPTIONS)), job)

    def _compile(self, function: Callable[..., None], compiler: Any) -> Any:
        self._started += 1
        if not any(self._folder.glob(f"*/*.{function.__name__}-*.nbi")):
            self._report(f"compiling kernels for this processor, once: {self._started} of {_KERNEL_COUNT}")
        return compiler(function)


def load_kernels(report: Callable[[str], None]) -> Kernels:
    """Another process does any compiling, because the compiler keeps some 70 MB for good."""
    folder = _cache_folder()
    try:
        # Numba would quietly use a folder of its own choice, and later load stale kernels from it.
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise LoadError(
            f"kernels cannot be kept in {folder} ({error.strerror}): set XDG_CACHE_HOME to a writable folder"
        ) from None
    if len(list(folder.glob("*/*.nbi"))) < _KERNEL_COUNT:
        # If compiling fails there, the kernels are compiled here, where the error is seen.
        with subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        ) as compiler:
            for line in compiler.stdout or ():
                report(line.rstrip())
    return Kernels(report)


if __name__ == "__main__":
    Kernels(partial(print, flush=True))
