"""Qwen3-MoE: Qwen3 with a mixture of experts in most layers, or all."""

from typing import Any

from logitline_worker.checkpoint.tensors import Tensors
from logitline_worker.graph.values import Value
from logitline_worker.models import blocks
from logitline_worker.models.experts import COUNT_SPELLINGS, expert_matrices, mixture, routed
from logitline_worker.models.families.qwen3 import Qwen3
from logitline_worker.models.options import Count


class Qwen3Moe(Qwen3, kw_only=True):
    model_types = ("qwen3_moe",)
    architecture = "Qwen3MoeForCausalLM"
    spellings = (*Qwen3.spellings, *COUNT_SPELLINGS, "decoder_sparse_step", "mlp_only_layers")

    head_dim: Count | None = None
    num_key_value_heads: Count | None = 4
    num_experts: Count = 128
    num_local_experts: Count | None = None
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def experts(self, layer: int) -> int:
        dense = layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step
        return 0 if dense else self.num_local_experts or self.num_experts

    def is_sliding(self, layer: int) -> bool:
        return True

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"experts": list(map(self.experts, range(self.num_hidden_layers)))}

    def mlp(self, x: Value, layer_weights: Tensors, number: int) -> Value:
        if not (count := self.experts(number)):
            return super().mlp(x, layer_weights, number)
        matrices = expert_matrices(layer_weights / "mlp.experts", count, x.width, self.moe_intermediate_size)
        logits = blocks.linear(x, layer_weights / "mlp", gate=count)
        route = routed(logits, self.num_experts_per_tok, number, renormalized=self.norm_topk_prob)
        return mixture(x, route, layer_weights / "mlp.experts", matrices, self.activation)


FAMILY = Qwen3Moe
