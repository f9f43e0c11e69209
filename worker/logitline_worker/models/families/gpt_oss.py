"""gpt-oss: a window in every other layer, sinks, YaRN, and experts with a clamped gate, often in MXFP4."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from logitline_protocol.engine import LoadError
from logitline_worker.checkpoint.tensors import Tensors
from logitline_worker.graph.ops import Activation, Attend
from logitline_worker.graph.values import Value
from logitline_worker.graph.weight import LARGEST_MXFP4_SCALE, Mxfp4, Weight
from logitline_worker.models import blocks
from logitline_worker.models.decoder import Sliding
from logitline_worker.models.experts import COUNT_SPELLINGS, mixture, routed
from logitline_worker.models.options import Count, Positive, Window

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_BLOCK = 32


class GptOss(Sliding, kw_only=True):
    model_types = ("gpt_oss",)
    architecture = "GptOssForCausalLM"
    spellings = (*Sliding.spellings, *COUNT_SPELLINGS, "quantization_config")

    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    max_position_embeddings: Count = 131072
    rms_norm_eps: float = 1e-5
    rope_theta: float = 150000.0
    sliding_window: Window = 128
    num_local_experts: Count = 128
    num_experts: Count | None = None
    num_experts_per_tok: Count = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0
    quantization_config: dict[str, Any] | None = None

    @property
    def experts(self) -> int:
        return self.num_experts or self.num_local_experts

    @property
    def activation(self) -> Activation:
        return Activation("clamped_silu", self.swiglu_limit, self.swiglu_alpha)

    def slides(self, layer: int) -> bool:
        return layer % 2 == 0

    def rope_options(self, layer: int) -> dict[str, Any]:
        return super().rope_options(layer) or _YARN

    def check(self) -> None:
        super().check()
        if self.quantization_config and self.quantization_config.get("quant_method") != "mxfp4":
            raise LoadError(
                "config.json sets a quantization_config other than mxfp4, which is not implemented"
            )

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"experts": self.experts}

    def scoring(self, attend: Attend, weights: Tensors) -> Attend:
        return replace(attend, sinks=weights.take("sinks", self.num_attention_heads))

    def mlp(self, x: Value, layer_weights: Tensors, number: int) -> Value:
        weights, count, width = layer_weights / "mlp.experts", self.experts, self.intermediate_size
        up = self._matrix(weights, "gate_up_proj", 2 * width, x.width, interleaved=True)
        down = self._matrix(weights, "down_proj", x.width, width, interleaved=False)
        route = routed(
            blocks.linear(x, layer_weights / "mlp", router=count), self.num_experts_per_tok, number
        )
        up_bias = weights.take("gate_up_proj_bias", count, 2 * width)
        up_bias = up_bias if weights.is_gguf else up_bias.changed(_gates_first)
        biases = up_bias, weights.take("down_proj_bias", count, x.width)
        return mixture(
            x, route, weights, (up, down), self.activation, biases=biases, gates_first=_ones_gates_first
        )

    def _matrix(self, weights: Tensors, name: str, outputs: int, inputs: int, *, interleaved: bool) -> Weight:
        if weights.is_gguf:
            return weights.take(name, self.experts, outputs, inputs)
        ordered = _gates_first if interleaved else Tensor.contiguous
        if name in weights or not (self.quantization_config or f"{name}_blocks" in weights):
            return weights.take(name, self.experts, inputs, outputs).changed(lambda saved: ordered(saved.mT))
        if inputs % _BLOCK:
            raise LoadError(f"MXFP4 needs a hidden_size and an intermediate_size that {_BLOCK} divides")
        shape = self.experts, outputs, inputs // _BLOCK
        codes = weights.take(f"{name}_blocks", *shape, _BLOCK // 2, dtypes=(torch.uint8,))
        scales = weights.take(f"{name}_scales", *shape, dtypes=(torch.uint8,))

        def stored() -> Mxfp4:
            if (exponents := scales.read()).max() > LARGEST_MXFP4_SCALE:
                raise LoadError(f"a {name}_scales holds NaN or infinity")
            return Mxfp4(ordered(codes.read()), ordered(exponents))

        return Weight((self.experts, outputs, inputs), 4 + 8 / _BLOCK, stored, is_quantized=True)


def _gates_first(by_expert: Tensor) -> Tensor:
    """Each expert's outputs are saved as gate, up, gate, up."""
    return torch.unflatten(by_expert, 1, (-1, 2)).transpose(1, 2).flatten(1, 2)


def _ones_gates_first(outputs: Tensor) -> Tensor:
    return _gates_first(outputs[None])[0]


FAMILY = GptOss
