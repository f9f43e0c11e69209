"""Random weights in each of GGUF's kinds."""

import hashlib
import math

import numpy as np
import torch

from logitline_worker.graph.quantized import KINDS, Quantized
from logitline_worker.graph.weight import Weight


def random_blocks(kind, *shape, seed=0, size=2**-4):
    """Any codes and integer factors, with values of up to about `size`. A hash never changes its stream."""
    scheme, block_bytes, _ = KINDS[kind]
    count = math.prod(shape) // KINDS[kind].inputs
    noise = hashlib.shake_128(f"{kind} {seed}".encode()).digest(count * block_bytes)
    blocks = np.frombuffer(noise, np.uint8).reshape(count, -1).copy()
    if kind == "MXFP4":
        blocks[:, 0] = 122 + round(math.log2(size)) + blocks[:, 0] % 4
    else:
        unit = size / 2**scheme.bits / (64 if scheme.has_runs else 1)
        for start in [208] if kind == "Q6_K" else [0, 2][: 1 + scheme.has_offsets]:
            halves = blocks[:, start : start + 2]
            halves[:] = (halves.view(np.int16) * (unit / 2**14)).astype(np.float16).view(np.uint8)
    return Quantized(kind, torch.from_numpy(blocks.reshape(*shape[:-1], -1)))


def as_weight(quantized):
    kind = KINDS[quantized.kind]
    shape = *quantized.data.shape[:-1], quantized.data.shape[-1] // kind.size * kind.inputs
    return Weight(shape, 8 * kind.size / kind.inputs, lambda: quantized, is_quantized=True)


def random_weight(kind, *shape, seed=0):
    return as_weight(random_blocks(kind, *shape, seed=seed))
