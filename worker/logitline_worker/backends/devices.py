"""Choose a back end. Each is imported only if chosen."""

import re

from logitline_protocol.engine import LoadError
from logitline_worker.backends.interface import Backend
from logitline_worker.progress import report


def open_backend(
    device: str, dtype: str | None, threads: int, quantized: bool = False, ranks_here: int = 1
) -> Backend:
    # The CUDA back end has never run on a GPU, so it has to be asked for by name.
    if device in {"auto", "cpu"}:
        if dtype not in {None, "float32", "int16"}:
            raise LoadError(f"--dtype {dtype} needs --device cuda: the CPU computes in float32 or int16")
        from logitline_worker.backends.cpu.backend import CpuBackend

        return CpuBackend(threads, report, dtype or ("int16" if quantized else "float32"), ranks_here)
    if not re.fullmatch(r"cuda(:\d+)?", device):
        raise LoadError(f"--device must be auto, cpu, cuda or cuda:N, not {device!r}")
    if dtype == "int16" or (quantized and not dtype):
        raise LoadError(
            "int16 and quantized weights need the CPU: on CUDA, choose a float --dtype, which widens them"
        )
    try:
        from logitline_worker.backends.cuda.backend import CudaBackend
    except ModuleNotFoundError as error:
        raise LoadError(
            f"--device cuda needs {error.name}: install logitline with its `cuda` extra"
        ) from None
    return CudaBackend(device, dtype, report)
