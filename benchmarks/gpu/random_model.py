"""Models of Qwen3's design with random weights, made on the device, so that nothing is downloaded."""

import torch
from msgspec.structs import replace

from logitline_worker.backends.interface import Norm
from logitline_worker.model.config import Architecture, Rope
from logitline_worker.model.weights import Layer, ModelWeights

QWEN3_8B = Architecture(
    family="qwen3",
    vocabulary=151_936,
    context=40_960,
    hidden_size=4096,
    intermediate_size=12_288,
    heads=32,
    kv_heads=8,
    head_size=128,
    windows=(0,) * 36,
    activation="silu",
    epsilon=1e-6,
    rope=Rope(1e6),
    tied=False,
)
# Small enough for Triton's interpreter.
TINY = replace(
    QWEN3_8B,
    vocabulary=200,
    context=512,
    hidden_size=48,
    intermediate_size=32,
    heads=4,
    kv_heads=1,
    head_size=16,
    windows=(0, 0),
)


def random_weights(sizes, backend, normal=torch.randn):
    place = backend.device.place
    torch.manual_seed(0)

    def matrix(outputs, inputs, **options):
        weight = normal(outputs, inputs, dtype=backend.dtype, device=place)
        return backend.matrix(weight.mul_(inputs**-0.5), **options)

    def norm(width):
        return Norm(backend.constant(1 + normal(width, device=place) / 10), None, sizes.epsilon)

    hidden, wide, head = sizes.hidden_size, sizes.intermediate_size, sizes.head_size
    layers = [
        Layer(
            attention_norm=norm(hidden),
            qkv=matrix((sizes.heads + 2 * sizes.kv_heads) * head, hidden),
            query_norm=norm(head),
            key_norm=norm(head),
            output=matrix(hidden, sizes.heads * head),
            mlp_norm=norm(hidden),
            up=matrix(2 * wide, hidden, activation=sizes.activation, gated=True),
            down=matrix(hidden, wide),
        )
        for _ in sizes.windows
    ]
    embedding, output_head = matrix(sizes.vocabulary, hidden), matrix(sizes.vocabulary, hidden)
    return ModelWeights(embedding, None, layers, norm(hidden), output_head)
