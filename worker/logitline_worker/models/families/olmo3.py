"""OLMo 3: OLMo 2 with a window in three layers of four, and a rope for each type of layer."""

from typing import Any

from logitline_worker.models.decoder import Sliding
from logitline_worker.models.families.olmo2 import Olmo2
from logitline_worker.models.rope import of_layer_type

_THETA = 5e5


class Olmo3(Olmo2, kw_only=True):
    model_types = ("olmo3",)
    architecture = "Olmo3ForCausalLM"

    rope_theta: float = _THETA

    def slides(self, layer: int) -> bool:
        return (layer + 1) % 4 != 0

    def window(self, layer: int) -> int:
        return Sliding.window(self, layer)

    def rope_options(self, layer: int) -> dict[str, Any]:
        """As in transformers, rope_theta is only that of the full layers."""
        sliding = self.is_sliding(layer)
        theta = _THETA if sliding else self.rope_theta
        return {"rope_theta": theta} | of_layer_type(self.rope_parameters, self.rope_scaling, sliding=sliding)


FAMILY = Olmo3
