"""Mixtral: Mistral with a mixture of experts for its MLP."""

from typing import Any

from logitline_worker.checkpoint.tensors import Tensors
from logitline_worker.graph.values import Value
from logitline_worker.models import blocks
from logitline_worker.models.experts import COUNT_SPELLINGS, expert_matrices, mixture, routed
from logitline_worker.models.families.mistral import Mistral
from logitline_worker.models.options import Count, Window


class Mixtral(Mistral, kw_only=True):
    model_types = ("mixtral",)
    architecture = "MixtralForCausalLM"
    spellings = (*Mistral.spellings, *COUNT_SPELLINGS)

    rms_norm_eps: float = 1e-5
    rope_theta: float = 1e6
    sliding_window: Window = None
    num_local_experts: Count = 8
    num_experts: Count | None = None
    num_experts_per_tok: Count = 2

    @property
    def experts(self) -> int:
        return self.num_experts or self.num_local_experts

    def is_sliding(self, layer: int) -> bool:
        return True

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"experts": self.experts}

    def tensor_name(self, saved: str) -> str:
        return super().tensor_name(saved).replace(".mlp.", ".block_sparse_moe.")

    def mlp(self, x: Value, layer_weights: Tensors, number: int) -> Value:
        weights, sizes = layer_weights / "block_sparse_moe", (self.experts, x.width, self.intermediate_size)
        matrices = expert_matrices(weights / "experts", *sizes, names=("w1", "w3", "w2"))
        route = routed(blocks.linear(x, weights, gate=self.experts), self.num_experts_per_tok, number)
        return mixture(x, route, weights / "experts", matrices, self.activation)


FAMILY = Mixtral
