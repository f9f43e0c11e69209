"""The peer: the same weights on stock torch, with fused projections and an unpaged cache."""

import torch
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from logitline_worker.model.rope import rotary_table


class StockModel:
    def __init__(self, sizes, weights, batch, positions):
        self._sizes, self._weights = sizes, weights
        like = weights.head.weight
        self.kv = like.new_zeros(len(weights.layers), 2, batch, sizes.kv_heads, positions, sizes.head_size)
        cosines, sines = rotary_table(sizes.rope, sizes.head_size, positions).to(like).chunk(2, -1)
        self._cosines, self._sines = torch.cat([cosines, cosines], -1), torch.cat([-sines, sines], -1)
        norms = [weights.final_norm]
        for layer in weights.layers:
            norms += [layer.attention_norm, layer.query_norm, layer.key_norm, layer.mlp_norm]
        self._gains = {id(norm): norm.weight.to(like) for norm in norms}

    def logits(self, tokens, start):
        """For the last of `tokens` [batch, length]: whole prompts from 0, or else one token each."""
        sizes, (batch, length) = self._sizes, tokens.shape
        new, counts = slice(start, start + length), [sizes.heads, sizes.kv_heads, sizes.kv_heads]
        x = self._weights.embedding.weight[tokens]
        for layer, (keys, values) in zip(self._weights.layers, self.kv[:, :, :batch], strict=True):
            qkv = linear(self._norm(x, layer.attention_norm), layer.qkv.weight)
            query, key, value = qkv.unflatten(-1, (-1, sizes.head_size)).transpose(1, 2).split(counts, 1)
            keys[:, :, new] = self._rotate(self._norm(key, layer.key_norm), new)
            values[:, :, new] = value
            attended = scaled_dot_product_attention(
                self._rotate(self._norm(query, layer.query_norm), new),
                keys[:, :, : new.stop],
                values[:, :, : new.stop],
                is_causal=length > 1,
                enable_gqa=True,
            )
            x = x + linear(attended.transpose(1, 2).flatten(2), layer.output.weight)
            gate, up = linear(self._norm(x, layer.mlp_norm), layer.up.weight).chunk(2, -1)
            x = x + linear(silu(gate) * up, layer.down.weight)
        return linear(self._norm(x[:, -1], self._weights.final_norm), self._weights.head.weight)

    def _norm(self, x, norm):
        return rms_norm(x, x.shape[-1:], self._gains[id(norm)], norm.epsilon)

    def _rotate(self, x, positions):
        return torch.addcmul(
            x * self._cosines[positions], x.roll(x.shape[-1] // 2, -1), self._sines[positions]
        )
