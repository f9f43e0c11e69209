"""Qwen3.5: Gated DeltaNet in most layers, and attention with a gated output in the others."""

from typing import Any, Literal

import torch

from logitline_protocol.engine import LoadError
from logitline_worker.checkpoint.tensors import Tensors
from logitline_worker.graph.ops import Activate, Activation, Convolve, DeltaRule, Norm
from logitline_worker.graph.state import Recurrence
from logitline_worker.graph.values import Value, apply
from logitline_worker.models import blocks
from logitline_worker.models.decoder import Decoder
from logitline_worker.models.options import Count, Positive


class Qwen35(Decoder, kw_only=True):
    model_types = ("qwen3_5_text",)
    architecture = "Qwen3_5ForCausalLM"
    spellings = (*Decoder.spellings, "full_attention_interval")

    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 32768
    partial_rotary_factor: Positive | None = 0.25
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Count = 4
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32

    def is_recurrent(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "linear_attention"
        return (layer + 1) % self.full_attention_interval != 0

    def check(self) -> None:
        super().check()
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise LoadError("config.json needs one of its layer_types for each of its num_hidden_layers")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise LoadError("config.json needs a linear_num_key_heads that divides linear_num_value_heads")
        if self.activation.name != "silu":
            raise LoadError("a hidden_act other than silu is not implemented for Gated DeltaNet")

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"recurrent": list(map(self.is_recurrent, range(self.num_hidden_layers)))}

    def layer(self, x: Value, weights: Tensors, number: int) -> Value:
        normed = self.norm(x, weights / "input_layernorm")
        if self.is_recurrent(number):
            x = x + self._delta_net(normed, weights / "linear_attn")
        else:
            x = x + self.attention(normed, weights / "self_attn", number)
        return x + self.mlp(self.norm(x, weights / "post_attention_layernorm"), weights, number)

    def norm(self, x: Value, weights: Tensors, size: int = 0) -> Value:
        return blocks.shifted_norm(x, weights, size or x.width, self.rms_norm_eps)

    def attention(self, x: Value, weights: Tensors, number: int) -> Value:
        size = self.head_size
        wide, narrow = self.num_attention_heads * size, self.kv_heads * size

        def queries_first(rows: torch.Tensor) -> torch.Tensor:
            """q_proj has each head's query and then its gate."""
            return torch.unflatten(rows, 0, (-1, 2, size)).transpose(0, 1).flatten(0, 2)

        projected = blocks.linear(x, weights, queries_first, q_proj=2 * wide, k_proj=narrow, v_proj=narrow)
        queries, gates, keys, values = projected.split(wide, wide, narrow, narrow)
        queries = self.norm(queries, weights / "q_norm", size)
        keys = self.norm(keys, weights / "k_norm", size)
        heads = self.attend(queries, keys, values, weights, number)
        return blocks.linear(heads * apply(Activate(gates, Activation("sigmoid"))), weights, o_proj=x.width)

    def _delta_net(self, x: Value, weights: Tensors) -> Value:
        heads, taps = self.linear_num_value_heads, self.linear_conv_kernel_dim
        key_size, value_size = self.linear_key_head_dim, self.linear_value_head_dim
        narrow, wide = self.linear_num_key_heads * key_size, heads * value_size
        mixed, gates = blocks.linears(x, weights, in_proj_qkv=2 * narrow + wide, in_proj_z=wide)
        # Apart, since a quantized file may keep these few rows as floats, which would widen the others.
        write, forget = blocks.linears(x, weights, in_proj_b=heads, in_proj_a=heads)
        filters = weights.take("conv1d.weight", mixed.width, 1, taps).changed(lambda saved: saved[:, 0])
        convolved = apply(Convolve(mixed, filters, _recurrence(x, (taps - 1) * mixed.width)))
        queries, keys, values = convolved.split(narrow, narrow, wide)
        rates = weights.take("A_log", heads), weights.take("dt_bias", heads)
        state = _recurrence(x, key_size * wide)
        out = apply(DeltaRule(values, queries, keys, forget, write, *rates, key_size, state))
        out = apply(Norm(out, value_size, self.rms_norm_eps, weights.take("norm.weight", value_size)))
        return blocks.linear(out * apply(Activate(gates, self.activation)), weights, out_proj=x.width)


def _recurrence(x: Value, size: int) -> Recurrence:
    return Recurrence(len(x.graph.nodes), size)


FAMILY = Qwen35
