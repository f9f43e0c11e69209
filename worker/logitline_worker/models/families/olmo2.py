"""OLMo 2: norms after each block instead of before it, and on all the heads of queries and keys together."""

from logitline_worker.checkpoint.tensors import Tensors
from logitline_worker.graph.values import Value
from logitline_worker.models.decoder import Sliding


class Olmo2(Sliding, kw_only=True):
    model_types = ("olmo2",)
    architecture = "Olmo2ForCausalLM"

    rms_norm_eps: float = 1e-5

    def window(self, layer: int) -> int:
        """Only its successor has any."""
        return 0

    def layer(self, x: Value, weights: Tensors, number: int) -> Value:
        attended = self.attention(x, weights / "self_attn", number)
        x = x + self.norm(attended, weights / "post_attention_layernorm")
        return x + self.norm(self.mlp(x, weights, number), weights / "post_feedforward_layernorm")

    def project(self, x: Value, weights: Tensors) -> tuple[Value, Value, Value]:
        queries, keys, values = super().project(x, weights)
        return self.norm(queries, weights / "q_norm"), self.norm(keys, weights / "k_norm"), values


FAMILY = Olmo2
