"""These tests run in Triton's interpreter, or on a GPU under `make test-gpu`."""

import functools
import importlib.util

import pytest

# Triton exists only for Linux.
collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]


@pytest.fixture(scope="session")
def cuda():
    """The back end for a compute type."""
    from logitline_worker.kernels.cuda.backend import CudaBackend

    return functools.cache(lambda dtype: CudaBackend("cuda", dtype, print))
