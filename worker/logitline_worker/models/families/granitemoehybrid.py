"""Granite 4.0, in those of its checkpoints that have neither Mamba layers nor experts."""

from logitline_protocol.engine import LoadError
from logitline_worker.checkpoint.tensors import Tensors
from logitline_worker.graph.values import Value
from logitline_worker.models import blocks
from logitline_worker.models.families.granite import Granite
from logitline_worker.models.options import Count
from logitline_worker.models.rope import Rope


class GraniteMoeHybrid(Granite, kw_only=True):
    model_types = ("granitemoehybrid",)
    architecture = "GraniteMoeHybridForCausalLM"
    spellings = (*Granite.spellings, "layers_block_type", "position_embedding_type", "intermediate_size")

    shared_intermediate_size: Count = 1024
    num_local_experts: int = 8
    position_embedding_type: str | None = None
    layer_types: list[str] | None = None
    layers_block_type: list[str] | None = None

    def rope(self, layer: int) -> Rope | None:
        return super().rope(layer) if self.position_embedding_type == "rope" else None

    def check(self) -> None:
        super().check()
        if set(self.layers_block_type or self.layer_types or ["mamba"]) - {"attention", "full_attention"}:
            raise LoadError("config.json's layer_types have Mamba layers, which are not implemented")
        if self.num_local_experts:
            raise LoadError("config.json sets num_local_experts, which is not implemented for Granite 4")

    def mlp(self, x: Value, layer_weights: Tensors, number: int) -> Value:
        weights = layer_weights / "shared_mlp"
        wide = blocks.linear(x, weights, input_linear=2 * self.shared_intermediate_size)
        return blocks.linear(blocks.gated(wide, self.activation), weights, output_linear=x.width)


FAMILY = GraniteMoeHybrid
