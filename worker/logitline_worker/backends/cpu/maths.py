"""exp and log from IEEE arithmetic alone, because libm's last bits differ between machines."""

import math

import numpy as np

from logitline_worker.backends.cpu.simd import Vec, bits_of, fma, from_bits, inline, routine, where

LN2 = 0.6931471805599453
_LN2_HIGH = float(np.float32(LN2))
_LN2_LOW = LN2 - _LN2_HIGH
# Adding this leaves round(x) + 127, the exponent field of 2^round(x), in a float's low bits.
_ROUNDER = 1.5 * 2**23 + 127
# exp(r) = 1 + r + r^2 (c2 + ... + c6 r^4) on |r| <= ln(2) / 2, fitted at Chebyshev points.
_C2, _C3, _C4, _C5, _C6 = 0.499999881, 0.166665182, 0.0416695327, 0.00836892147, 0.00137513888
# Anything smaller counts as 0. That keeps products clear of subnormals, which are slow.
_NEGLIGIBLE = -64.0


@inline
def exp(x: Vec) -> Vec:
    """For x <= 88. exp(0) is exactly 1, exp(-inf) is 0, and NaN stays NaN."""
    rounded = fma(x, 1 / LN2, _ROUNDER)
    power = rounded - _ROUNDER
    rest = fma(power, -_LN2_LOW, fma(power, -_LN2_HIGH, x))
    series = fma(fma(fma(fma(rest, _C6, _C5), rest, _C4), rest, _C3), rest, _C2)
    series = fma(fma(series, rest, 1.0), rest, 1.0)
    return where(x < _NEGLIGIBLE, 0.0, series * from_bits(bits_of(rounded) << 23))


@routine
def log(x: float) -> float:
    """For finite x > 0, in float64. log(1) is exactly 0."""
    fraction, power = math.frexp(x)
    if fraction < 0.7071067811865476:
        fraction, power = fraction * 2, power - 1
    # log(f) = 2 atanh(s), and |s| < 0.172 makes its series short.
    s = (fraction - 1) / (fraction + 1)
    series = 0.0
    for odd in range(19, 0, -2):
        series = series * (s * s) + 1 / odd
    return 2 * s * series + power * LN2
