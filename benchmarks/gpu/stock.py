"""The peer: the same weights on stock torch, with fused projections and an unpaged cache."""

from functools import partial

import torch
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from logitline_worker.graph.ops import Linear, Norm


class StockModel:
    def __init__(self, decoder, graph, batch, positions, dtype=None):
        """`graph` is the Qwen3 `decoder`'s. Only its weights are used: four matrices and norms a layer."""
        ops, size = [node.op for node in graph.nodes], decoder.head_size
        *matrices, self._head = (op.weight.read().to(dtype=dtype) for op in ops if isinstance(op, Linear))
        self._decoder, self._embedding, like = decoder, ops[0].table.read(), self._head
        *norms, self._final_norm = (
            partial(rms_norm, normalized_shape=[op.size], weight=op.weight.read().to(like), eps=op.epsilon)
            for op in ops
            if isinstance(op, Norm)
        )
        self._layers = [(matrices[at : at + 4], norms[at : at + 4]) for at in range(0, len(norms), 4)]
        self.kv = like.new_zeros(len(self._layers), 2, batch, decoder.kv_heads, positions, size)
        cosines, sines = decoder.rotary(0, size).table(positions).to(like).chunk(2, -1)
        self._cosines, self._sines = torch.cat([cosines, cosines], -1), torch.cat([-sines, sines], -1)

    def logits(self, tokens, start, last=1):
        """For the `last` few of `tokens` [batch, length]: whole prompts from 0, or else one token each."""
        decoder, (batch, length) = self._decoder, tokens.shape
        new = slice(start, start + length)
        counts = [decoder.num_attention_heads, decoder.kv_heads, decoder.kv_heads]
        x = self._embedding[tokens].to(self._head.dtype)
        for (matrices, norms), (keys, values) in zip(self._layers, self.kv[:, :, :batch], strict=True):
            (qkv, output, gate_and_up, down), (first_norm, query_norm, key_norm, mlp_norm) = matrices, norms
            heads = linear(first_norm(x), qkv).unflatten(-1, (-1, decoder.head_size))
            query, key, value = heads.transpose(1, 2).split(counts, 1)
            keys[:, :, new] = self._rotate(key_norm(key), new)
            values[:, :, new] = value
            attended = scaled_dot_product_attention(
                self._rotate(query_norm(query), new),
                keys[:, :, : new.stop],
                values[:, :, : new.stop],
                is_causal=length > 1,
                enable_gqa=True,
            )
            x = x + linear(attended.transpose(1, 2).flatten(2), output)
            gate, up = linear(mlp_norm(x), gate_and_up).chunk(2, -1)
            x = x + linear(silu(gate) * up, down)
        return linear(self._final_norm(x[:, -last:]), self._head)

    def _rotate(self, x, positions):
        return torch.addcmul(
            x * self._cosines[positions], x.roll(x.shape[-1] // 2, -1), self._sines[positions]
        )
