"""Every op compiled for sm_80 and sm_90 at real sizes. That takes minutes, so `make test` leaves it out."""

import pytest

from tests.worker.backends.cuda.shapes import SHAPES
from tests.worker.backends.cuda.test_compilation import (  # noqa: F401 (they run on the builds here)
    compiled,
    test_16_bits_use_the_tensor_cores_and_float32_is_not_cut_to_tf32,
    test_after_the_first_row_nothing_is_compiled_and_only_selection_is_launched_outside_a_graph,
    test_every_kernel_fits_the_gpu_and_its_registers,
    test_no_sum_depends_on_the_order_of_atomics,
)

BUILDS = [f"{architecture} bfloat16 {shape}" for architecture in (80, 90) for shape in SHAPES]
BUILDS += ["80 float16 gpt-oss-20b", "80 float32 gemma4-26b", "90 float32 qwen3.5-35b"]


@pytest.fixture(scope="module", params=BUILDS)
def build(request, pytestconfig, tmp_path_factory):
    return compiled(request.param, pytestconfig, tmp_path_factory)
