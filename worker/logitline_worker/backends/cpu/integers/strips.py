"""How integer weights are stored: in strips of 16 outputs, each one sequential read with a scheme of its own.

word      16 bits for an output's even inputs, and beside them 16 for its odd ones
block     vectors of 16 words, through which the codes run from the lowest bit on; then the factors
strip     the float16 of all its runs, if it has any; then its blocks
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from logitline_worker.backends.cpu.kernel import job_type
from logitline_worker.backends.cpu.simd import LANES
from logitline_worker.graph.quantized import KINDS, Array, Scheme
from logitline_worker.graph.weight import Weight

# By Cauchy-Schwarz, no sum of products of two blocks, whole or in part, exceeds the product of their
# Euclidean norms. These two leave room for rounding, and their product is under 2^31. The norm of a quantized
# block is under 2^15.
INPUT_NORM, WEIGHT_NORM = 2**15 - 8, 2**16 - 16

ROUNDED = Scheme(16, "float32", block=64)  # what floats become
UNPACKED = [Scheme(16, "float32"), Scheme(16, "float32", has_offsets=True)]
SCHEMES = [ROUNDED, *(kind.scheme for kind in KINDS.values())]  # a strip names its own by its place here

STRIP = job_type("scheme runs blocks block_bytes")
_FACTOR_BYTES = {"float32": 4, "float16": 2, "uint8": 1, "int8": 1, "exponent": 1}


def code_bytes(scheme: Scheme) -> int:
    return LANES * scheme.block * scheme.bits // 8


def factor_bytes(scheme: Scheme) -> int:
    """Of one factor for a strip's outputs."""
    return LANES * _FACTOR_BYTES[scheme.factor]


def block_bytes(scheme: Scheme) -> int:
    return code_bytes(scheme) + factor_bytes(scheme) * (1 + (scheme.has_offsets or scheme.factor == "int8"))


def run_bytes(scheme: Scheme) -> int:
    return 2 * LANES * (1 + scheme.has_offsets) * scheme.has_runs


def strip_bytes(weight: Weight) -> int:
    """An estimate."""
    return int(weight.size * (weight.bits + 0.125 if weight.is_quantized else 16.5) / 8)


@dataclass(frozen=True)
class Strips:
    """A matrix. Each two strips are a panel."""

    count: int  # of panels
    table: NDArray[Any]  # STRIP records, and those of one more panel for prefetches
    tiled: Scheme  # the form in which tiles take them
    memory: Sequence[Array]
