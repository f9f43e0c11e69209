"""The activations of `graph.ops`, in float32. A NAME of None leaves x as it is."""

import triton
import triton.language as tl


@triton.jit
def bounded(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """LIMIT * tanh(x / LIMIT)"""
    return LIMIT - 2 * LIMIT / (1 + tl.exp(x * (2 / LIMIT)))


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr) -> tl.tensor:
    if NAME == "silu":
        x = x / (1 + tl.exp(-x))
    elif NAME == "gelu_tanh":  # (1 + tanh(y)) / 2 = 1 / (1 + exp(-2y))
        x = x / (1 + tl.exp((x + x * x * x * 0.044715) * -1.5957691216057308))
    elif NAME == "gelu":
        x = x * 0.5 * (1 + tl.erf(x * 0.7071067811865476))
    elif NAME == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif NAME == "softcap":
        x = bounded(x, LIMIT)
    elif NAME == "clamped_silu":
        x = tl.where(x > LIMIT, LIMIT, x)
        x = x / (1 + tl.exp(x * -SLOPE))
    else:
        tl.static_assert(NAME is None, "an unknown activation")
    return x


@triton.jit
def gate(
    gates: tl.tensor, up: tl.tensor, NAME: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr
) -> tl.tensor:
    if NAME == "clamped_silu":
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
    return activate(gates, NAME, LIMIT, SLOPE) * up
