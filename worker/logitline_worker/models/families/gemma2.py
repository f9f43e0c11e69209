"""Gemma 2: norms on both sides of a block, a window in every other layer, and bounded scores and logits."""

import math
from dataclasses import replace

from msgspec import field

from logitline_worker.checkpoint.tensors import Tensors
from logitline_worker.graph.ops import Activate, Activation, Attend
from logitline_worker.graph.values import Graph, Value, apply
from logitline_worker.graph.weight import Weight
from logitline_worker.models import blocks
from logitline_worker.models.decoder import Sliding
from logitline_worker.models.options import Count, Layers, Positive, activation_named


class Gemma2(Sliding, kw_only=True):
    model_types = ("gemma2",)
    architecture = "Gemma2ForCausalLM"

    vocab_size: Count = 256000
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Layers = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 8192
    hidden_act: str = field(default="gelu_pytorch_tanh", name="hidden_activation")
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: Positive = 256.0
    attn_logit_softcapping: Positive | None = 50.0
    final_logit_softcapping: Positive | None = 30.0

    @property
    def activation(self) -> Activation:
        return activation_named("hidden_activation", self.hidden_act)

    @property
    def attention_scale(self) -> float:
        return blocks.inverse_root(self.query_pre_attn_scalar)

    def slides(self, layer: int) -> bool:
        return layer % 2 == 0

    def embed(self, graph: Graph, table: Weight) -> Value:
        return super().embed(graph, table) * math.sqrt(table.shape[1])

    def layer(self, x: Value, weights: Tensors, number: int) -> Value:
        attended = self.attention(self.norm(x, weights / "input_layernorm"), weights / "self_attn", number)
        x = x + self.norm(attended, weights / "post_attention_layernorm")
        return x + self.norm(self.feed_forward(x, weights, number), weights / "post_feedforward_layernorm")

    def feed_forward(self, x: Value, weights: Tensors, number: int) -> Value:
        return self.mlp(self.norm(x, weights / "pre_feedforward_layernorm"), weights, number)

    def norm(self, x: Value, weights: Tensors, size: int = 0) -> Value:
        return blocks.shifted_norm(x, weights, size or x.width, self.rms_norm_eps)

    def scoring(self, attend: Attend, weights: Tensors) -> Attend:
        return replace(attend, softcap=self.attn_logit_softcapping or 0.0)

    def logits(self, x: Value) -> Value:
        limit = self.final_logit_softcapping
        return apply(Activate(x, Activation("softcap", limit))) if limit else x


FAMILY = Gemma2
