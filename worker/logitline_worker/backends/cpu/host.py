"""What the processor offers. It decides speed and storage, never a result."""

import platform

from numba import config
from numba.core.codegen import get_host_cpu_features

# NUMBA_CPU_NAME=generic sets the features to none.
FEATURES = set((get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(","))

IS_X86, IS_ARM = platform.machine() == "x86_64", platform.machine() in {"aarch64", "arm64"}
WIDE_REGISTERS = "+avx512f" in FEATURES
CONVERTS_HALVES = "+f16c" in FEATURES or IS_ARM
