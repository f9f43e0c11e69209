"""Qwen3.5's mixture of experts, beside which every row goes through one shared expert."""

from logitline_worker.checkpoint.tensors import Tensors
from logitline_worker.graph.ops import Activate, Activation
from logitline_worker.graph.values import Value, apply
from logitline_worker.models import blocks
from logitline_worker.models.experts import expert_matrices, mixture, routed
from logitline_worker.models.families.qwen3_5 import Qwen35
from logitline_worker.models.options import Count


class Qwen35Moe(Qwen35, kw_only=True):
    model_types = ("qwen3_5_moe_text",)
    architecture = "Qwen3_5MoeForCausalLM"
    spellings = (*Qwen35.spellings, "intermediate_size")

    intermediate_size: Count = 1  # no layer has a plain MLP
    num_key_value_heads: Count | None = 2
    num_experts: Count = 256
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512

    def mlp(self, x: Value, layer_weights: Tensors, number: int) -> Value:
        weights, activation = layer_weights / "mlp", self.activation
        logits, opening = blocks.linears(x, weights, gate=self.num_experts, shared_expert_gate=1)
        matrices = expert_matrices(weights / "experts", self.num_experts, x.width, self.moe_intermediate_size)
        route = routed(logits, self.num_experts_per_tok, number)
        mixed = mixture(x, route, weights / "experts", matrices, activation)
        shared = blocks.gated_mlp(
            x, weights / "shared_expert", self.shared_expert_intermediate_size, activation
        )
        return mixed + shared * apply(Activate(opening, Activation("sigmoid")))


FAMILY = Qwen35Moe
