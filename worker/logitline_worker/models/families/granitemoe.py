"""GraniteMoe: Granite with a mixture of experts for its MLP."""

from logitline_worker.checkpoint.tensors import Tensors
from logitline_worker.graph.values import Value
from logitline_worker.models import blocks
from logitline_worker.models.experts import mixture, routed
from logitline_worker.models.families.granite import Granite
from logitline_worker.models.options import Count

# transformers' own names, which a trainer may save, and those on the hub.
_RENAMED = {
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
    "router.weight": "router.layer.weight",
}


class GraniteMoe(Granite, kw_only=True):
    model_types = ("granitemoe",)
    architecture = "GraniteMoeForCausalLM"

    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    def tensor_name(self, saved: str) -> str:
        layer, block, name = super().tensor_name(saved).partition(".block_sparse_moe.")
        return layer + block + _RENAMED.get(name, name)

    def mlp(self, x: Value, layer_weights: Tensors, number: int) -> Value:
        weights = layer_weights / "block_sparse_moe"
        count, width = self.num_local_experts, self.intermediate_size
        up = weights.take("input_linear.weight", count, 2 * width, x.width)
        down = weights.take("output_linear.weight", count, x.width, width)
        route = routed(blocks.linear(x, weights / "router", layer=count), self.num_experts_per_tok, number)
        return mixture(x, route, weights / "experts", (up, down), self.activation)


FAMILY = GraniteMoe
