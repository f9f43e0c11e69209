"""These tests run in Triton's interpreter, or on a GPU under `make test-gpu`."""

import functools
import importlib.util

import pytest

from logitline_protocol.engine import LoadError

# Triton exists only for Linux.
collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]


@pytest.fixture(scope="session")
def cuda():
    """The back end for a compute type."""
    from logitline_worker.backends.cuda.backend import CudaBackend
    from tests.support.interpreter import use_interpreter

    use_interpreter()
    backend = functools.cache(lambda dtype: CudaBackend("cuda", dtype, print))
    try:
        backend("bfloat16")
    except LoadError as error:
        pytest.exit(str(error), returncode=2)
    return backend
