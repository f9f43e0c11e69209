"""The integer kernels under each x86 instruction set that this processor has, for `make test-models`."""

import os
import subprocess
import sys

import pytest

from logitline_worker.backends.cpu.host import FEATURES
from tests.worker.backends.test_cpu_integers import DIGEST

AVX2 = ["+avx", "+avx2", "+fma", "+f16c"]
AVX512 = [*AVX2, "+avx512f", "+avx512bw", "+avx512dq", "+avx512vl"]
SETS = {"haswell": AVX2, "skylake-avx512": AVX512, "cascadelake": [*AVX512, "+avx512vnni"]}


@pytest.mark.parametrize("name", SETS)
def test_the_integer_kernels_give_the_recorded_bits(name):
    if not FEATURES.issuperset(SETS[name]):
        pytest.skip("this processor cannot run it")
    target = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": ",".join(SETS[name])}
    command = [sys.executable, "-m", "tests.worker.backends.test_cpu_integers"]
    assert subprocess.check_output(command, env=os.environ | target, text=True).split()[-1] == DIGEST
