"""Qwen3: Qwen2 with a norm on each head of queries and keys."""

from logitline_worker.checkpoint.tensors import Tensors
from logitline_worker.graph.values import Value
from logitline_worker.models.families.qwen2 import Qwen2
from logitline_worker.models.options import Count


class Qwen3(Qwen2, kw_only=True):
    model_types = ("qwen3",)
    architecture = "Qwen3ForCausalLM"

    head_dim: Count | None = 128

    def project(self, x: Value, weights: Tensors) -> tuple[Value, Value, Value]:
        queries, keys, values = super().project(x, weights)
        size = self.head_size
        return self.norm(queries, weights / "q_norm", size), self.norm(keys, weights / "k_norm", size), values


FAMILY = Qwen3
