"""Activations, from IEEE arithmetic alone."""

from typing import Any

from logitline_worker.backends.cpu.kernel import job_type
from logitline_worker.backends.cpu.maths import exp
from logitline_worker.backends.cpu.simd import Record, Vec, fma, inline, splat, where
from logitline_worker.graph.ops import Activation

ACTIVATION = job_type("kind", "limit slope")
IDENTITY, SILU, GELU_TANH, GELU, SIGMOID, SOFTCAP, CLAMPED_SILU = range(7)
_KINDS = {
    "silu": SILU,
    "gelu_tanh": GELU_TANH,
    "gelu": GELU,
    "sigmoid": SIGMOID,
    "softcap": SOFTCAP,
    "clamped_silu": CLAMPED_SILU,
}
# erfc(z) = exp(-z^2) t p(t) with t = 1 / (1 + 0.4 z). A least-squares fit on [0, 8], to 2e-7 of the value.
_ERFC = (
    *(0.0414602011, -0.139877164, 0.079964318, 0.0962669632, 0.0713560431),
    *(0.198158062, 0.20035035, 0.226705503, 0.225615919),
)


def activation_fields(activation: Activation | None) -> dict[str, Any]:
    if activation is None:
        return {"kind": IDENTITY, "limit": 0, "slope": 0}
    return {"kind": _KINDS[activation.name], "limit": activation.limit, "slope": activation.slope}


@inline
def _over_sigmoid(minus_t: Vec) -> Vec:
    """1 / sigmoid(t)"""
    return exp(where(minus_t > 64.0, 64.0, minus_t)) + 1.0


@inline
def silu(x: Vec) -> Vec:
    return x / _over_sigmoid(x * -1.0)


@inline
def sigmoid(x: Vec) -> Vec:
    return splat(1.0) / _over_sigmoid(x * -1.0)


@inline
def softplus(x: Vec) -> Vec:
    """log(1 + exp(x)), as max(x, 0) + log(1 + exp(-|x|)), which neither overflows nor cancels."""
    small = exp(where(x < 0.0, x, x * -1.0))
    # log(1 + small) = 2 atanh(s), and s <= 1/3 makes its series short.
    s = small / (small + 2.0)
    bounded = where(s < 2.0**-20, 0.0, s)  # whose square is no subnormal
    series = splat(0.0)
    for odd in range(15, 0, -2):
        series = fma(series, bounded * bounded, 2 / odd)
    return fma(s, series, where(x < 0.0, 0.0, x))


@inline
def softcap(x: Vec, limit: float) -> Vec:
    """limit * tanh(x / limit)"""
    t = x / limit
    # Near 0 the exponential form would cancel, and tanh's series is short.
    square = t * t
    series = fma(fma(fma(fma(square, 62 / 2835, -17 / 315), square, 2 / 15), square, -1 / 3), square, 1.0)
    return where(square < 0.0625, x * series, (sigmoid(t * 2.0) * 2.0 - 1.0) * limit)


@inline
def _gelu(x: Vec) -> Vec:
    z = where(x < 0.0, x * -1.0, x) * 0.7071067811865476
    t, series = splat(1.0) / fma(z, 0.4, 1.0), splat(0.0)
    for coefficient in _ERFC:
        series = fma(series, t, coefficient)
    tail = exp(z * z * -1.0) * series * t * 0.5
    return x * where(x < 0.0, tail, splat(1.0) - tail)


@inline
def activate(activation: Record, x: Vec) -> Vec:
    kind = activation.kind
    if kind == IDENTITY:
        return x
    if kind == SILU:
        return silu(x)
    if kind == GELU_TANH:  # x * sigmoid(t), with t = 2 sqrt(2 / pi) (x + 0.044715 x^3)
        return x / _over_sigmoid(x * fma(x * x, -0.0713548162726, -1.5957691216057))
    if kind == GELU:
        return _gelu(x)
    if kind == SIGMOID:
        return sigmoid(x)
    if kind == SOFTCAP:
        return softcap(x, activation.limit)
    x = where(x > activation.limit, activation.limit, x)
    return x / _over_sigmoid(x * -activation.slope)


@inline
def gate(activation: Record, gates: Vec, up: Vec) -> Vec:
    if activation.kind == CLAMPED_SILU:
        limit = activation.limit
        up = where(up > limit, limit, where(up < -limit, -limit, up)) + 1.0
    return activate(activation, gates) * up
