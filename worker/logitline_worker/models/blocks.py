"""The pieces that layers are made of, each from a checkpoint's usual names."""

import math
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate

from torch import Tensor

from logitline_worker.checkpoint.tensors import Tensors
from logitline_worker.graph.adapters import Arrangement, Layer
from logitline_worker.graph.ops import Activate, Activation, Linear, Norm, Rotate, Store
from logitline_worker.graph.quantized import Quantized
from logitline_worker.graph.rotary import Rotary
from logitline_worker.graph.state import KeyValues
from logitline_worker.graph.values import Value, apply
from logitline_worker.graph.weight import Weight, joined


def linear(x: Value, weights: Tensors, arranged: Arrangement | None = None, /, **outputs: int) -> Value:
    """The layers of these names as one, side by side. Biases are used where the checkpoint has them.

    `arranged` puts the outputs of the first in another order.
    """

    def stacked(part: str, *inputs: int) -> Weight:
        first, *others = (weights.take(f"{name}.{part}", count, *inputs) for name, count in outputs.items())
        return joined([first.reordered(arranged) if arranged else first, *others])

    starts = accumulate(outputs.values(), initial=0)
    first, *others = map(Layer, map(weights.full_name, outputs), outputs.values(), starts)
    layers = (first._replace(arranged=arranged) if arranged else first, *others)
    has_bias = any(f"{name}.bias" in weights for name in outputs)
    return apply(Linear(x, stacked("weight", x.width), stacked("bias") if has_bias else None, layers))


def linears(x: Value, weights: Tensors, **outputs: int) -> list[Value]:
    return linear(x, weights, **outputs).split(*outputs.values())


def layer_norm(x: Value, weights: Tensors, epsilon: float) -> Value:
    return apply(Norm(x, x.width, epsilon, weights.take("weight", x.width), weights.take("bias", x.width)))


def shifted_norm(x: Value, weights: Tensors, size: int, epsilon: float) -> Value:
    """An RMS norm whose factors transformers saves less 1."""
    weight = weights.take("weight", size)
    return apply(
        Norm(x, size, epsilon, weight if weights.is_gguf else weight.mapped(lambda saved: saved + 1))
    )


def gated(x: Value, activation: Activation) -> Value:
    return apply(Activate(x, activation, gated=True))


def gated_mlp(x: Value, weights: Tensors, width: int, activation: Activation) -> Value:
    wide = linear(x, weights, gate_proj=width, up_proj=width)
    return linear(gated(wide, activation), weights, down_proj=x.width)


def rotated(x: Value, rotary: Rotary | None) -> Value:
    return x if rotary is None else apply(Rotate(x, rotary))


def stored(keys: Value, values: Value, head_size: int) -> KeyValues:
    number = sum(isinstance(node.op, Store) for node in keys.graph.nodes)
    state = KeyValues(number, keys.width // head_size, head_size)
    apply(Store(keys, values, state))
    return state


def parts(whole: Weight, count: int, dimension: int) -> list[Weight]:
    """Equal parts of a large tensor. Read in order, they read it once, and it is let go after the last."""
    shape = tuple(size // count if place == dimension else size for place, size in enumerate(whole.shape))
    if whole.is_quantized and not whole.has_whole_blocks(shape[-1]):
        whole = whole.changed(Tensor.contiguous)
    read_whole = cache(lambda: whole.quantized()[0].data if whole.is_quantized else whole.read())

    def read(number: int) -> Tensor | Quantized:
        part = read_whole().chunk(count, dimension)[number].contiguous()
        if number == count - 1:
            read_whole.cache_clear()
        return Quantized(whole.kind, part) if whole.is_quantized else part

    return [replace(whole, shape=shape, stored=partial(read, number)) for number in range(count)]


def inverse_root(size: float) -> float:
    """Unlike a power, a square root is rounded alike everywhere."""
    return 1 / math.sqrt(size)
