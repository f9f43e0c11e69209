"""Gemma 3: Gemma 2 with norms on queries and keys in place of bounds, and a rope for each type of layer."""

from typing import Any

from logitline_worker.checkpoint.tensors import Tensors
from logitline_worker.graph.values import Value
from logitline_worker.models.families.gemma2 import Gemma2
from logitline_worker.models.options import Count, Positive
from logitline_worker.models.rope import of_layer_type


class Gemma3(Gemma2, kw_only=True):
    model_types = ("gemma3_text",)
    architecture = "Gemma3ForCausalLM"
    spellings = (*Gemma2.spellings, "sliding_window_pattern", "rope_local_base_freq")

    vocab_size: Count = 262208
    max_position_embeddings: Count = 131072
    sliding_window_pattern: Count = 6
    rope_theta: float = 1e6
    rope_local_base_freq: Positive = 1e4
    # Refused if set: transformers passes over the first, and over the second in a multimodal model.
    attn_logit_softcapping: None = None
    final_logit_softcapping: None = None

    def slides(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    def rope_options(self, layer: int) -> dict[str, Any]:
        sliding = self.is_sliding(layer)
        theta = self.rope_local_base_freq if sliding else self.rope_theta
        return {"rope_theta": theta} | of_layer_type(self.rope_parameters, self.rope_scaling, sliding=sliding)

    def project(self, x: Value, weights: Tensors) -> tuple[Value, Value, Value]:
        queries, keys, values = super().project(x, weights)
        size = self.head_size
        return self.norm(queries, weights / "q_norm", size), self.norm(keys, weights / "k_norm", size), values


FAMILY = Gemma3
