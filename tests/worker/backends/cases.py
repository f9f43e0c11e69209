"""A small graph for each op and option, alone and where it can be fused. Every back end is held to them."""

from functools import partial

import torch

from logitline_worker.graph import ops
from logitline_worker.graph.ops import Activation
from logitline_worker.graph.rotary import Rotary
from logitline_worker.graph.state import KeyValues, Recurrence
from logitline_worker.graph.values import apply
from logitline_worker.graph.weight import Mxfp4, Weight

SILU, CLAMPED = Activation("silu"), Activation("clamped_silu", 1.5, 1.702)
ACTIVATIONS = [SILU, CLAMPED, Activation("softcap", 3.0), *map(Activation, ("gelu", "gelu_tanh", "sigmoid"))]


def linear(make, x, outputs, bias=True):
    return apply(ops.Linear(x, make.weight(outputs, x.width), make.weight(outputs) if bias else None))


def arithmetic(make):
    x, y = make.input(48), make.input(48)
    return (y * x + x * 0.3) * linear(make, y, 1) + y


def residuals(make):
    """The second sum may not overwrite x, which the last product still reads."""
    x = make.input(80) + make.graph.add(ops.Embed(make.weight(400, 80), "position"))
    x = x + linear(make, make.input(48), 80)
    first, second = linear(make, x, 80), linear(make, x, 80, bias=False)
    return linear(make, x + first + second, 70)


def activation(make, kind, gated, fused):
    x = make.input(96, scale=3)
    return apply(ops.Activate(linear(make, x, 160) if fused else x, kind, gated))


def norm(make, size, weight, bias):
    weights = (make.weight(size, mean=1) if weight else None, make.weight(size) if bias else None)
    return apply(ops.Norm(make.input(96, scale=5), size, 1e-3, *weights))


def attention(make, size=32, pairs=16, normed=True, scale=None, sinks=False, layers=1, **options):
    x = make.input(48)
    rotary = Rotary(size, tuple(torch.logspace(0, -3, pairs).tolist()), 1.0 if 2 * pairs == size else 1.2)

    def changed(heads):
        heads = apply(ops.Norm(heads, size, 1e-6, make.weight(size, mean=1))) if normed else heads
        return apply(ops.Rotate(heads, rotary)) if pairs else heads

    for number in range(layers):
        queries, keys, values = linear(make, x, 10 * size).split(6 * size, 2 * size, 2 * size)
        state = KeyValues(number, 2, size)
        apply(ops.Store(changed(keys), values, state))
        extra = make.weight(6, scale=2) if sinks else None
        heads = apply(ops.Attend(changed(queries), state, scale or size**-0.5, sinks=extra, **options))
        x = x + linear(make, heads, 48)
    return x


def unlike_layers(make):
    """Their heads differ in number, in size, and in how many share their keys."""
    x = make.input(48)
    for number, (heads, kv_heads, size) in enumerate([(2, 2, 32), (8, 1, 16), (4, 2, 16)]):
        widths, state = (heads * size, kv_heads * size, kv_heads * size), KeyValues(number, kv_heads, size)
        queries, keys, values = linear(make, x, sum(widths)).split(*widths)
        apply(ops.Store(keys, values, state))
        x = apply(ops.Attend(queries, state, 0.2))
    return x


def experts(make, count=5, chosen=2, renormalized=True, kind=SILU, extras=False, mxfp4=False):
    def matrices(outputs, inputs):
        if not mxfp4:
            return make.weight(count, outputs, inputs)
        shape, random = (count, outputs, inputs // 32), partial(torch.randint, generator=make.generator)
        stored = Mxfp4(random(256, (*shape, 16)).byte(), random(121, 125, shape).byte())
        return Weight((count, outputs, inputs), 4.25, lambda: stored)

    hidden, wide = (96, 64) if mxfp4 else (80, 48)
    x = make.input(hidden)
    route = ops.Route(
        linear(make, x, count), chosen, renormalized, make.weight(count, mean=1) if extras else None
    )
    biases = (make.weight(count, 2 * wide), make.weight(count, hidden)) if extras else ()
    return x + apply(
        ops.Experts(x, apply(route), kind, matrices(2 * wide, hidden), matrices(hidden, wide), *biases)
    )


def tied_experts(make):
    logits = make.input(16) * 0.0
    return apply(ops.Route(logits, 3, True))


def convolution(make):
    return apply(ops.Convolve(make.input(80), make.weight(80, 4), Recurrence(0, 3 * 80)))


def delta_rule(make, key_size=32, value_size=48):
    widths = (4 * value_size, 2 * key_size, 2 * key_size, 4, 4)
    parts = linear(make, make.input(48), sum(widths)).split(*widths)
    state = Recurrence(0, 4 * key_size * value_size)
    return apply(ops.DeltaRule(*parts, make.weight(4, mean=-2, scale=2), make.weight(4), key_size, state))


CASES = {
    "arithmetic": arithmetic,
    "residuals": residuals,
    **{
        f"{kind.name}{', gated' * gated}{', fused' * fused}": partial(
            activation, kind=kind, gated=gated, fused=fused
        )
        for kind in ACTIVATIONS
        for gated in (False, True)
        for fused in (False, True)
    },
    "rms norm": partial(norm, size=96, weight=True, bias=False),
    "layer norm": partial(norm, size=96, weight=True, bias=True),
    "bare norm of heads": partial(norm, size=32, weight=False, bias=False),
    "attention": attention,
    "attention without positions": partial(attention, size=48, pairs=0, normed=False),
    "attention in a window": partial(attention, window=37, layers=2),
    "attention, partly rotated": partial(attention, pairs=5),
    "attention, scaled and capped": partial(attention, scale=0.4, softcap=4.0),
    "attention with sinks": partial(attention, sinks=True, window=130, layers=2),
    "attention of unlike layers": unlike_layers,
    "experts": experts,
    "experts, not renormalized": partial(experts, count=37, chosen=8, renormalized=False),
    "experts with biases and scales": partial(experts, kind=CLAMPED, extras=True),
    "experts in MXFP4": partial(experts, mxfp4=True),
    "tied experts": tied_experts,
    "convolution": convolution,
    "delta rule": delta_rule,
    "delta rule, wide": partial(delta_rule, key_size=128, value_size=128),
}
