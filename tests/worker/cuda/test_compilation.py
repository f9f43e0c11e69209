"""Every kernel compiled for real GPUs at Qwen3-8B's shape, by the launches that a worker makes."""

import json
import os
import subprocess
import sys

import pytest

KERNELS = {
    "embed",
    "normalize",
    "matmul",
    "store_kv",
    "prepare_queries",
    "attend",
    "merge",
    "stash",
    "select",
}
# What runs sm_80's instructions may have as little as 99 KiB.
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}
BUILDS = [(80, "bfloat16"), (90, "bfloat16"), (80, "float32"), (90, "float32")]


@pytest.fixture(scope="module", params=BUILDS, ids=lambda build: f"sm_{build[0]}-{build[1]}")
def build(request, pytestconfig):
    architecture, dtype = request.param
    command = [sys.executable, "-m", "tests.worker.cuda.stand_in", str(architecture), dtype]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath, env=environment)
    return json.loads(output) | {"architecture": architecture, "dtype": dtype}


def test_every_kernel_fits_the_gpu_without_spills(build):
    assert {kernel["name"] for kernel in build["kernels"]} == KERNELS
    for kernel in build["kernels"]:
        assert kernel["shared"] <= SHARED_BYTES[build["architecture"]] and not kernel["spilled"], kernel


def test_16_bits_use_the_tensor_cores_and_float32_is_not_cut_to_tf32(build):
    for kernel in build["kernels"]:
        multiplies = kernel["name"] in {"matmul", "attend"} and build["dtype"] != "float32"
        assert bool(kernel["tensor_cores"]) == multiplies and not kernel["tf32"], kernel


def test_no_sum_depends_on_the_order_of_atomics(build):
    assert not any(kernel["atomics"] for kernel in build["kernels"])


def test_after_the_first_row_nothing_is_compiled_and_only_selection_is_launched_outside_a_graph(build):
    assert (build["before_ready"], build["after_ready"]) == (len(build["kernels"]), 0)
    assert build["launches"] == build["steps"]
