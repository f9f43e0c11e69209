"""The CPU's bits on 64-bit ARM under QEMU, for `make test-arm`, which sets ARM_PYTHON.

Run as a module, it prints the digests of a model's replies in a compute type.
"""

import json
import os
import platform
import subprocess
import sys

import pytest

from tests.release.test_bits import observed, sampled
from tests.support.tiny_model import END_ID, write_tiny_model
from tests.support.worker import cpu_backend, make_worker

RECORDED = {
    "float32": "tests/release/test_bits.py::test_a_narrowed_worker_has_its_released_fingerprint_and_bits",
    "integers": "tests/worker/backends/test_cpu_integers.py::test_the_bits_are_those_of_every_processor",
}
MODELS = [("llama", "int16"), ("qwen3_moe", "float32"), ("qwen3_5_text", "float32")]


@pytest.fixture
def on_arm(pytestconfig):
    root = pytestconfig.rootpath
    path = os.pathsep.join(str(root / package) for package in ("protocol", "worker"))
    return lambda *arguments: subprocess.run(
        [os.environ["ARM_PYTHON"], "-m", *arguments],
        cwd=root,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )


def digests(model, dtype):
    return observed(make_worker(model, cpu_backend(1, dtype)), sampled(END_ID, long=150))


@pytest.mark.parametrize("name", RECORDED)
def test_it_gives_the_recorded_bits(on_arm, name):
    done = on_arm("pytest", "-q", "--noconftest", RECORDED[name])
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(("family", "dtype"), MODELS)
def test_it_gives_this_processors_bits(on_arm, tmp_path, family, dtype):
    model = write_tiny_model(tmp_path, family)
    done = on_arm("tests.worker.backends.arm", model, dtype)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == ["aarch64", digests(model, dtype)]


if __name__ == "__main__":
    print(json.dumps([platform.machine(), digests(*sys.argv[1:])]))
