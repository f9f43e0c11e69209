"""Granite 3: Llama with four multipliers."""

from logitline_worker.checkpoint.tensors import Tensors
from logitline_worker.graph.values import Graph, Value
from logitline_worker.graph.weight import Weight
from logitline_worker.models.decoder import Decoder
from logitline_worker.models.options import Positive


class Granite(Decoder, kw_only=True):
    model_types = ("granite",)
    architecture = "GraniteForCausalLM"

    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    @property
    def attention_scale(self) -> float:
        return self.attention_multiplier

    def embed(self, graph: Graph, table: Weight) -> Value:
        return super().embed(graph, table) * self.embedding_multiplier

    def layer(self, x: Value, weights: Tensors, number: int) -> Value:
        attended = self.attention(self.norm(x, weights / "input_layernorm"), weights / "self_attn", number)
        x = x + attended * self.residual_multiplier
        fed = self.mlp(self.norm(x, weights / "post_attention_layernorm"), weights, number)
        return x + fed * self.residual_multiplier

    def logits(self, x: Value) -> Value:
        return x * (1 / self.logits_scaling)


FAMILY = Granite
