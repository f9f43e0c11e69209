"""Qwen2 and Qwen2.5: Llama with biases, and an optional window in the later layers."""

from logitline_worker.models.decoder import Sliding
from logitline_worker.models.options import Count


class Qwen2(Sliding, kw_only=True):
    model_types = ("qwen2",)
    architecture = "Qwen2ForCausalLM"

    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 32768
    use_sliding_window: bool = False
    max_window_layers: int = 28

    def slides(self, layer: int) -> bool:
        return layer >= self.max_window_layers

    def window(self, layer: int) -> int:
        return super().window(layer) if self.use_sliding_window else 0


FAMILY = Qwen2
