"""Phi-3, Phi-3.5 and Phi-4: Llama with its projections saved side by side, and often LongRoPE."""

from typing import Any

from logitline_worker.checkpoint.tensors import Tensors
from logitline_worker.graph.values import Value
from logitline_worker.models import blocks
from logitline_worker.models.decoder import Decoder
from logitline_worker.models.options import Count, Positive, Window


class Phi3(Decoder, kw_only=True):
    model_types = ("phi3",)
    architecture = "Phi3ForCausalLM"

    max_position_embeddings: Count = 4096
    original_max_position_embeddings: Count | None = 4096
    partial_rotary_factor: Positive | None = 1.0
    rms_norm_eps: float = 1e-5
    sliding_window: Window = None

    def window(self, layer: int) -> int:
        return self.sliding_window or 0

    def rope_options(self, layer: int) -> dict[str, Any]:
        given = super().rope_options(layer)
        older_name = given.get("rope_type", given.get("type")) in ("su", "yarn")
        return given | {"rope_type": "longrope"} if older_name else given

    def project(self, x: Value, weights: Tensors) -> tuple[Value, Value, Value]:
        wide, narrow = self.num_attention_heads * self.head_size, self.kv_heads * self.head_size
        projected = blocks.linear(x, weights, qkv_proj=wide + 2 * narrow)
        queries, keys, values = projected.split(wide, narrow, narrow)
        return queries, keys, values

    def mlp(self, x: Value, layer_weights: Tensors, number: int) -> Value:
        wide = blocks.linear(x, layer_weights / "mlp", gate_up_proj=2 * self.intermediate_size)
        return blocks.linear(blocks.gated(wide, self.activation), layer_weights / "mlp", down_proj=x.width)


FAMILY = Phi3
