"""The text model of Gemma 4 Unified: Gemma 4 without experts or an input for each layer."""

from logitline_worker.models.families.gemma4 import Gemma4
from logitline_worker.models.options import Count, Window


class Gemma4Unified(Gemma4, kw_only=True):
    model_types = ("gemma4_unified_text",)
    architecture = "Gemma4UnifiedForCausalLM"

    max_position_embeddings: Count = 262144
    sliding_window: Window = 1024

    def __post_init__(self) -> None:
        self.hidden_size_per_layer_input, self.enable_moe_block = 0, False


FAMILY = Gemma4Unified
