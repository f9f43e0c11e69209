"""GPT-NeoX and Pythia: layer norms, a plain MLP beside the attention, and rope on part of each head."""

import re

import torch
from msgspec import field

from logitline_worker.checkpoint.tensors import Tensors
from logitline_worker.graph.ops import Activate, Linear
from logitline_worker.graph.values import Graph, Value, apply
from logitline_worker.models import blocks
from logitline_worker.models.decoder import Decoder
from logitline_worker.models.options import Positive


class GptNeox(Decoder, kw_only=True):
    model_types = ("gpt_neox",)
    architecture = "GPTNeoXForCausalLM"
    unused = r"\.attention\.((masked_)?bias|rotary_emb\.inv_freq)$"

    hidden_act: str = "gelu"
    rms_norm_eps: float = field(default=1e-5, name="layer_norm_eps")
    rope_theta: float = field(default=10000.0, name="rotary_emb_base")
    partial_rotary_factor: Positive | None = field(default=0.25, name="rotary_pct")
    use_parallel_residual: bool = True

    def __post_init__(self) -> None:
        self.num_key_value_heads = self.head_dim = None

    def tensor_name(self, saved: str) -> str:
        name = re.sub(r"^lm_head\.", "embed_out.", re.sub(r"^(gpt_neox\.)+", "", saved))
        return f"gpt_neox.{name}" if re.match(r"(layers|embed_in|final_layer_norm)\.", name) else name

    def build(self, graph: Graph, weights: Tensors) -> Value:
        table, head, head_bias = self.tables(weights, "gpt_neox.embed_in", "embed_out")
        x = self.embed(graph, table)
        for number in range(self.num_hidden_layers):
            x = self.layer(x, weights / f"gpt_neox.layers.{number}", number)
        return apply(Linear(self.norm(x, weights / "gpt_neox.final_layer_norm"), head, head_bias))

    def layer(self, x: Value, weights: Tensors, number: int) -> Value:
        attended = x + self.attention(
            self.norm(x, weights / "input_layernorm"), weights / "attention", number
        )
        fed = self.norm(x if self.use_parallel_residual else attended, weights / "post_attention_layernorm")
        wide = blocks.linear(fed, weights / "mlp", dense_h_to_4h=self.intermediate_size)
        activated = apply(Activate(wide, self.activation))
        return attended + blocks.linear(activated, weights / "mlp", dense_4h_to_h=x.width)

    def attention(self, x: Value, weights: Tensors, number: int) -> Value:
        width = self.num_attention_heads * self.head_size
        projected = blocks.linear(x, weights, self._by_kind, query_key_value=3 * width)
        queries, keys, values = projected.split(width, width, width)
        return blocks.linear(self.attend(queries, keys, values, weights, number), weights, dense=x.width)

    def norm(self, x: Value, weights: Tensors, size: int = 0) -> Value:
        return blocks.layer_norm(x, weights, self.rms_norm_eps)

    def _by_kind(self, saved: torch.Tensor) -> torch.Tensor:
        """A checkpoint has each head's queries, keys and values together."""
        return torch.unflatten(saved, 0, (self.num_attention_heads, 3, -1)).transpose(0, 1).flatten(0, 2)


FAMILY = GptNeox
