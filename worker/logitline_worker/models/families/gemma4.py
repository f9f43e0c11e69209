"""Gemma 4: heads that differ by layer, borrowed keys and values, an input for each layer, and experts."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from logitline_protocol.engine import LoadError
from logitline_worker.checkpoint.tensors import Tensors
from logitline_worker.graph.adapters import Layer
from logitline_worker.graph.ops import Activate, Attend, Linear, Norm
from logitline_worker.graph.state import KeyValues
from logitline_worker.graph.values import Graph, Value, apply
from logitline_worker.graph.weight import Weight
from logitline_worker.models import blocks
from logitline_worker.models.decoder import Decoder
from logitline_worker.models.experts import mixture, routed
from logitline_worker.models.families.gemma2 import Gemma2
from logitline_worker.models.options import Count, Layers, Positive, Window
from logitline_worker.models.rope import of_layer_type

_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_theta": 1e6, "rope_type": "proportional", "partial_rotary_factor": 0.25},
}
_LayerNumber = Annotated[str, Meta(pattern="^[0-9]{1,9}$")]


class _Heads(Struct, forbid_unknown_fields=True):
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None


class Gemma4(Gemma2, kw_only=True):
    model_types = ("gemma4_text",)
    architecture = "Gemma4ForCausalLM"
    unused = r"\.self_attn\.(k_proj|v_proj|k_norm)\.(weight|bias)$"  # of the layers that borrow
    spellings = (
        *Gemma2.spellings,
        "global_head_dim",
        "num_global_key_value_heads",
        "per_layer_config",
        "use_bidirectional_attention",
    )

    vocab_size: Count = 262144
    num_hidden_layers: Layers = 30
    max_position_embeddings: Count = 131072
    sliding_window: Window = 512
    attn_logit_softcapping: None = None
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: Literal["vision"] | None = None  # text stays causal
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[_LayerNumber, _Heads] | UnsetType | None = UNSET  # replaces those two
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Annotated[int, Meta(ge=0)] = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: int = 262144
    hidden_size_per_layer_input: Annotated[int, Meta(ge=0)] | None = 256
    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Count | None = None

    # What the config means.

    def slides(self, layer: int) -> bool:
        return (layer + 1) % 6 != 0

    def is_sliding(self, layer: int) -> bool:
        return layer < self.num_hidden_layers - 1 and super().is_sliding(layer)

    def rope_options(self, layer: int) -> dict[str, Any]:
        by_type = self.rope_scaling or self.rope_parameters or _ROPES
        return of_layer_type(by_type, None, sliding=self.is_sliding(layer))

    def heads(self, layer: int) -> tuple[int, int]:
        """The number of its heads of keys and values, and their size."""
        own = _Heads()
        if self.per_layer_config is not UNSET:
            own = {int(key): each for key, each in (self.per_layer_config or {}).items()}.get(layer, own)
        elif not self.is_sliding(layer):
            own = _Heads(
                self.num_global_key_value_heads if self.attention_k_eq_v else None, self.global_head_dim
            )
        return own.num_key_value_heads or self.kv_heads, own.head_dim or self.head_size

    def lender(self, layer: int) -> int:
        """The layer whose keys and values it attends to: the latest of its type that has any."""
        storing = range(min(layer + 1, self.num_hidden_layers - self.num_kv_shared_layers))
        for other in reversed(storing):
            if self.is_sliding(other) == self.is_sliding(layer) and self.heads(other) == self.heads(layer):
                return other
        raise LoadError(f"config.json's num_kv_shared_layers leaves layer {layer} no keys of its type")

    def check(self) -> None:
        super().check()
        if any(self.num_attention_heads % self.heads(layer)[0] for layer in range(self.num_hidden_layers)):
            raise LoadError("config.json needs in each layer a num_key_value_heads that divides its heads")
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise LoadError("config.json needs a vocab_size_per_layer_input that covers its vocab_size")
        chosen, count = self.top_k_experts or 0, self.num_experts or 0
        if self.enable_moe_block and not (self.moe_intermediate_size and 0 < chosen <= count):
            raise LoadError("config.json needs a moe_intermediate_size, and top_k_experts of its num_experts")

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"heads": list(map(self.heads, range(self.num_hidden_layers)))}

    # The graph.

    def build(self, graph: Graph, weights: Tensors) -> Value:
        table, head, head_bias = self.tables(weights, "model.embed_tokens")
        inputs = self._input_weights(weights / "model")
        x = self.embed(graph, table)
        for number in range(self.num_hidden_layers):
            own = weights / f"model.layers.{number}"
            x = self.layer(x, own, number)
            if inputs:
                x = x + self._with_input(x, self._input(graph, table, number, *inputs[number]), own)
            x = x * own.take("layer_scalar", 1).read().item()
        return self.logits(apply(Linear(self.norm(x, weights / "model.norm"), head, head_bias)))

    def norm(self, x: Value, weights: Tensors, size: int = 0) -> Value:
        return Decoder.norm(self, x, weights, size)

    def attention(self, x: Value, weights: Tensors, number: int) -> Value:
        count, size = self.heads(number)
        rotary, lender = self.rotary(number, size), self.lender(number)
        widths = {"q_proj": self.num_attention_heads * size}
        if lender == number:
            widths["k_proj"] = count * size
            if self.is_sliding(number) or not self.attention_k_eq_v:
                widths["v_proj"] = count * size
        queries, *others = blocks.linears(x, weights, **widths)
        if others:
            keys = blocks.rotated(self.norm(others[0], weights / "k_norm", size), rotary)
            blocks.stored(keys, apply(Norm(others[-1], size, self.rms_norm_eps)), size)
        queries = blocks.rotated(self.norm(queries, weights / "q_norm", size), rotary)
        heads = apply(Attend(queries, KeyValues(lender, count, size), 1.0, self.window(number)))
        return blocks.linear(heads, weights, o_proj=self.hidden_size)

    def mlp(self, x: Value, layer_weights: Tensors, number: int) -> Value:
        doubled = self.use_double_wide_mlp and self.lender(number) != number
        return blocks.gated_mlp(
            x, layer_weights / "mlp", self.intermediate_size * (1 + doubled), self.activation
        )

    def feed_forward(self, x: Value, weights: Tensors, number: int) -> Value:
        dense = super().feed_forward(x, weights, number)
        if not self.enable_moe_block:
            return dense
        dense = self.norm(dense, weights / "post_feedforward_layernorm_1")
        return dense + self.norm(self._experts(x, weights, number), weights / "post_feedforward_layernorm_2")

    def _experts(self, x: Value, weights: Tensors, number: int) -> Value:
        assert self.num_experts and self.top_k_experts and self.moe_intermediate_size
        count, width, router = self.num_experts, self.moe_intermediate_size, weights / "router"
        normed = apply(Norm(x, x.width, self.rms_norm_eps, router.take("scale", x.width)))
        logits = blocks.linear(normed * blocks.inverse_root(x.width), router, proj=count)
        route = routed(logits, self.top_k_experts, number, scales=router.take("per_expert_scale", count))
        up = weights.take("experts.gate_up_proj", count, 2 * width, x.width)
        down = weights.take("experts.down_proj", count, x.width, width)
        fed = self.norm(x, weights / "pre_feedforward_layernorm_2")
        return mixture(fed, route, weights / "experts", (up, down), self.activation)

    def _input_weights(self, weights: Tensors) -> list[tuple[Weight, Weight, Weight]]:
        """For each layer: its own embedding, its projection of the usual one, and the norm of that."""
        if not (width := self.hidden_size_per_layer_input):
            return []
        count = self.num_hidden_layers
        tables = weights.take("embed_tokens_per_layer.weight", self.vocab_size_per_layer_input, count * width)
        projections = weights.take("per_layer_model_projection.weight", count * width, self.hidden_size)
        norms = [weights.take("per_layer_projection_norm.weight", width)] * count
        return list(
            zip(blocks.parts(tables, count, 1), blocks.parts(projections, count, 0), norms, strict=True)
        )

    def _input(
        self, graph: Graph, table: Weight, number: int, own: Weight, projection: Weight, norm: Weight
    ) -> Value:
        """It starts from the token again, so that no embedding has to be stashed with each position."""
        count, width = self.num_hidden_layers, projection.shape[0]
        layer = Layer(
            "model.per_layer_model_projection", count * width, 0, lambda rows: rows.chunk(count)[number]
        )
        projected = apply(Linear(self.embed(graph, table), projection, layers=(layer,)))
        projected *= blocks.inverse_root(self.hidden_size)
        normed = apply(Norm(projected, projected.width, self.rms_norm_eps, norm))
        return (normed + self.embed(graph, own)) * blocks.inverse_root(2)

    def _with_input(self, x: Value, given: Value, weights: Tensors) -> Value:
        gate = apply(Activate(blocks.linear(x, weights, per_layer_input_gate=given.width), self.activation))
        projected = blocks.linear(gate * given, weights, per_layer_projection=x.width)
        return self.norm(projected, weights / "post_per_layer_input_norm")


FAMILY = Gemma4
