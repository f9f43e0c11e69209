"""Models of Qwen3's design with random weights, made on the device, so that nothing is downloaded."""

import dataclasses

import torch
import triton
from msgspec.structs import replace

from logitline_worker.backends.interface import Capacity
from logitline_worker.checkpoint.tensors import Tensors
from logitline_worker.graph.values import Node
from logitline_worker.graph.weight import Weight
from logitline_worker.models.families.qwen3 import Qwen3
from logitline_worker.models.registry import build

QWEN3_8B = Qwen3(
    vocab_size=151_936,
    max_position_embeddings=40_960,
    hidden_size=4096,
    intermediate_size=12_288,
    num_hidden_layers=36,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    rope_theta=1e6,
)
# Small enough for Triton's interpreter.
TINY = replace(
    QWEN3_8B,
    vocab_size=200,
    max_position_embeddings=512,
    hidden_size=48,
    intermediate_size=32,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=1,
    head_dim=16,
)
INTERPRETED = triton.knobs.runtime.interpret
SIZES = TINY if INTERPRETED else QWEN3_8B


def random_graph(decoder, backend, normal=torch.randn):
    """Each weight is made as its op takes it, so that all models of this graph share one copy."""
    graph, place = build(decoder, Tensors()), backend.device.place
    torch.manual_seed(0)

    def random(shape):
        if len(shape) == 1:
            values = 1 + normal(*shape, device=place) / 10
        else:
            values = normal(*shape, dtype=backend.dtype, device=place).mul_(shape[1] ** -0.5)
        return Weight(shape, 8 * values.element_size(), lambda: values)

    for number, (op, out) in enumerate(graph.nodes):
        weights = {name: random(each.shape) for name, each in vars(op).items() if isinstance(each, Weight)}
        graph.nodes[number] = Node(dataclasses.replace(op, **weights), out)
    return graph


def compile_with_cache(backend, graph, pages, rows, context):
    passes = backend.prepare(graph)
    cache = backend.cache(passes.layout, Capacity(pages))
    return backend.compile(passes, cache, rows, context, lambda share: None), cache
