"""A dense model's kernels compiled for real GPUs, by a worker's launches. architectures.py has all others."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.tiny_model import write_tiny_model
from tests.worker.backends.cuda.shapes import FURTHER_KERNELS, SHAPES

DENSE = {"embed", "normalize", "matmul", "store_kv", "change_heads", "attend", "merge", "stash", "select"}
DENSE |= {"latents", "deltas"}
# What runs sm_80's instructions may have as little as 99 KiB.
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}
# GPT-2 takes the branches that Qwen3 omits: biases, layer norm, GELU, learned positions, an odd vocabulary.
BUILDS = ["80 bfloat16 qwen3-8b", "80 float32 qwen3-8b", "90 float16 gpt2"]


def compiled(name, pytestconfig, tmp_path_factory):
    architecture, dtype, shape = name.split()
    model = shape if shape in SHAPES else write_tiny_model(tmp_path_factory.mktemp(shape), shape)
    command = [sys.executable, "-m", "tests.worker.backends.cuda.stand_in", architecture, dtype, model]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath, env=environment)
    return json.loads(output) | {"architecture": int(architecture), "dtype": dtype, "shape": shape}


@pytest.fixture(scope="module", params=BUILDS)
def build(request, pytestconfig, tmp_path_factory):
    return compiled(request.param, pytestconfig, tmp_path_factory)


def test_every_kernel_fits_the_gpu_and_its_registers(build):
    assert {kernel["name"] for kernel in build["kernels"]} == DENSE | FURTHER_KERNELS.get(
        build["shape"], set()
    )
    may_spill = build["dtype"] == "float32" or build["shape"].startswith("gemma")  # for heads of 256
    for kernel in build["kernels"]:
        assert kernel["shared"] <= SHARED_BYTES[build["architecture"]], kernel
        assert kernel["spilled"] <= (16 if may_spill else 0), kernel


def test_16_bits_use_the_tensor_cores_and_float32_is_not_cut_to_tf32(build):
    for kernel in build["kernels"]:
        multiplies = (
            kernel["name"] in {"matmul", "attend", "latents", "deltas"} and build["dtype"] != "float32"
        )
        assert bool(kernel["tensor_cores"]) == multiplies and not kernel["tf32"], kernel


def test_no_sum_depends_on_the_order_of_atomics(build):
    assert not any(kernel["atomics"] for kernel in build["kernels"])


def test_after_the_first_row_nothing_is_compiled_and_only_selection_is_launched_outside_a_graph(build):
    assert (build["before_ready"], build["after_ready"]) == (len(build["kernels"]), 0)
    assert build["launches"] == build["steps"]
