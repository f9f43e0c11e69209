import gc
import os
import sys

import pytest

# Triton reads this when it is first imported, which transformers may do. `make test-gpu` sets it to 0.
os.environ.setdefault("TRITON_INTERPRET", "1")

# For this process and all that it starts. Idle threads would spin on the core of the other test process,
# and torch's first call into its vector maths is sometimes off by 1.5e-4 where two threads make it together.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

# Container images often forbid bytecode, and each of hundreds of processes would compile our sources again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# The first file compiles the CPU's kernels, and the next need none of them, so that two processes never
# compile the same. The other long files follow, which leaves short ones to even out the end.
FIRST_FILES = [
    "tests/worker/test_exactness.py",
    "tests/worker/backends/cuda/test_compilation.py",
    "tests/e2e/test_install.py",
    "tests/e2e/test_chaos.py",
    "tests/e2e/test_router_process.py",
    "tests/e2e/test_real_failover.py",
    "tests/worker/backends/cuda/test_worker.py",
    "tests/worker/models/test_against_transformers.py",
]


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start with the files that have the most tests


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make a million lasting objects, which every full garbage collection would walk."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    places = {file: place for place, file in enumerate(FIRST_FILES)}
    items.sort(key=lambda item: places.get(item.nodeid.partition("::")[0], len(places)))
