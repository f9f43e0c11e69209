"""SmolLM3: Llama in which every fourth layer has no rope."""

from logitline_protocol.engine import LoadError
from logitline_worker.models.decoder import Sliding
from logitline_worker.models.options import Count, Window
from logitline_worker.models.rope import Rope


class SmolLm3(Sliding, kw_only=True):
    model_types = ("smollm3",)
    architecture = "SmolLM3ForCausalLM"
    spellings = (*Sliding.spellings, "no_rope_layers", "no_rope_layer_interval")

    num_key_value_heads: Count | None = 4
    max_position_embeddings: Count = 32768
    tie_word_embeddings: bool = True
    rope_theta: float = 2e6
    no_rope_layers: list[int] | None = None  # despite its name, 1 is a layer with rope
    no_rope_layer_interval: Count = 4
    use_sliding_window: bool = False
    sliding_window: Window = None

    def rope(self, layer: int) -> Rope | None:
        listed = self.no_rope_layers
        turns = listed[layer] if listed else (layer + 1) % self.no_rope_layer_interval
        return super().rope(layer) if turns else None

    def slides(self, layer: int) -> bool:
        return self.use_sliding_window and self.rope(layer) is None

    def check(self) -> None:
        super().check()
        if self.no_rope_layers and len(self.no_rope_layers) < self.num_hidden_layers:
            raise LoadError("config.json needs one of its no_rope_layers for each of its num_hidden_layers")


FAMILY = SmolLm3
