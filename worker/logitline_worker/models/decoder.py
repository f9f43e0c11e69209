"""The usual decoder, which is Llama's. A family overrides the defaults and methods in which it differs."""

import re
from functools import cached_property
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct

from logitline_protocol.engine import LoadError
from logitline_worker.checkpoint.tensors import Tensors
from logitline_worker.graph.ops import Activation, Attend, Embed, Linear, Norm
from logitline_worker.graph.rotary import Rotary
from logitline_worker.graph.values import Graph, Value, apply
from logitline_worker.graph.weight import Weight
from logitline_worker.models import blocks
from logitline_worker.models.options import Count, Layers, Positive, Window, activation_named
from logitline_worker.models.rope import Rope

LayerType = Literal["full_attention", "sliding_attention"]


class Decoder(Struct, kw_only=True, dict=True):
    """Its fields are the keys of config.json that decide the maths, with transformers' defaults."""

    model_types: ClassVar[tuple[str, ...]]  # the first is the family's name
    architecture: ClassVar[str]
    # Tensors that some checkpoints have within the model, though they change no logit.
    unused: ClassVar[str] = r"rotary_emb\.inv_freq$"
    # Fields that `describe` gives only by their effect, because configs have several ways to say it.
    spellings: ClassVar[tuple[str, ...]] = (
        *("num_key_value_heads", "head_dim", "hidden_act", "rope_theta", "rope_scaling", "rope_parameters"),
        *("partial_rotary_factor", "sliding_window", "use_sliding_window", "max_window_layers"),
        *("layer_types", "original_max_position_embeddings"),
    )

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Layers
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: float = 10000.0
    original_max_position_embeddings: Count | None = None
    partial_rotary_factor: Positive | None = None  # a family that can turn part of a head has a default
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None

    # What the config means.

    @property
    def context(self) -> int:
        if (rope := self._longrope) and rope.short_factor:
            return min(self.max_position_embeddings, rope.original_max_position_embeddings)
        return self.max_position_embeddings

    @property
    def notice(self) -> str:
        """What a user should know of how the config is served."""
        if (rope := self._longrope) is None:
            return ""
        edge = rope.original_max_position_embeddings
        if rope.short_factor:
            return (
                f"LongRoPE: the short factors limit the context to {edge}; a larger --context takes the long"
            )
        return f"LongRoPE: all positions take the long factors; transformers does so only past {edge} tokens"

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def activation(self) -> Activation:
        return activation_named("hidden_act", self.hidden_act)

    @property
    def attention_scale(self) -> float:
        return blocks.inverse_root(self.head_size)

    def window(self, layer: int) -> int:
        return 0

    def rope(self, layer: int) -> Rope | None:
        rope = Rope.read(
            self.rope_options(layer),
            self.max_position_embeddings,
            self.original_max_position_embeddings,
            rope_theta=self.rope_theta,
            partial_rotary_factor=self.partial_rotary_factor or 1,
        )
        partial = rope.partial_rotary_factor != 1 and rope.rope_type != "proportional"
        if partial and self.default("partial_rotary_factor") is None:
            raise LoadError(
                f"config.json sets partial_rotary_factor, which {self.architecture} does not have"
            )
        return rope.up_to(self.longest)

    def rope_options(self, layer: int) -> dict[str, Any]:
        return self.rope_scaling or self.rope_parameters or {}

    @classmethod
    def default(cls, name: str) -> Any:
        return dict(zip(reversed(cls.__struct_fields__), reversed(cls.__struct_defaults__), strict=False))[
            name
        ]

    def check(self) -> None:
        if self.head_size <= 0 or self.num_attention_heads % self.kv_heads:
            raise LoadError("config.json needs a head_size, and a num_key_value_heads that divides its heads")

    def serve_up_to(self, context: int | None) -> None:
        """For maths that depends on the longest sequence, which must not be that of a request."""
        vars(self)["longest"] = context or 0

    @property
    def longest(self) -> int:
        asked: int = vars(self).get("longest", 0)
        return asked

    def describe(self) -> dict[str, Any]:
        """All that decides the maths. A field at its default is left out, so a new one changes nothing."""
        layers = range(self.num_hidden_layers)
        fields = (field for field in msgspec.structs.fields(self) if field.name not in self.spellings)
        given = {f.encode_name: getattr(self, f.name) for f in fields if getattr(self, f.name) != f.default}
        meant = {"family": self.model_types[0], "kv_heads": self.kv_heads, "head_size": self.head_size}
        ropes = [rope.describe() if rope else None for rope in map(self.rope, layers)]
        by_layer = {"windows": list(map(self.window, layers)), "rope": ropes}
        return meant | given | by_layer | {"activation": self.activation.name}

    def tensor_name(self, saved: str) -> str:
        """The usual name for a tensor of a base model, or of the text model within a multimodal one."""
        name = re.sub(r"^(model\.)?(language_model\.)+(model\.)?", "model.", saved)
        name = re.sub(r"^model\.(?=model\.|lm_head\.)", "", name)
        return f"model.{name}" if re.match(r"(layers|embed_tokens\w*|per_layer_\w+|norm)\.", name) else name

    # The graph.

    def build(self, graph: Graph, weights: Tensors) -> Value:
        table, head, head_bias = self.tables(weights, "model.embed_tokens")
        x = self.embed(graph, table)
        for number in range(self.num_hidden_layers):
            x = self.layer(x, weights / f"model.layers.{number}", number)
        return self.logits(apply(Linear(self.norm(x, weights / "model.norm"), head, head_bias)))

    def tables(
        self, weights: Tensors, name: str, head: str = "lm_head"
    ) -> tuple[Weight, Weight, Weight | None]:
        """The embedding, the head, and the head's bias."""
        shape = self.vocab_size, self.hidden_size
        if not self.tie_word_embeddings:
            table, own = weights.take(f"{name}.weight", *shape), weights.take(f"{head}.weight", *shape)
            return table, own, weights.optional(f"{head}.bias", self.vocab_size)
        # Of two tied tensors, a checkpoint may keep either. If they differ, both count, as in transformers.
        saved_head = weights.optional(f"{head}.weight", *shape)
        if saved_head and f"{name}.weight" not in weights:
            return saved_head, saved_head, None
        table = weights.take(f"{name}.weight", *shape)
        return table, saved_head if saved_head and not saved_head.read().equal(table.read()) else table, None

    def embed(self, graph: Graph, table: Weight) -> Value:
        return graph.add(Embed(table))

    def layer(self, x: Value, weights: Tensors, number: int) -> Value:
        x = x + self.attention(self.norm(x, weights / "input_layernorm"), weights / "self_attn", number)
        return x + self.mlp(self.norm(x, weights / "post_attention_layernorm"), weights, number)

    def norm(self, x: Value, weights: Tensors, size: int = 0) -> Value:
        size = size or x.width
        return apply(Norm(x, size, self.rms_norm_eps, weights.take("weight", size)))

    def attention(self, x: Value, weights: Tensors, number: int) -> Value:
        heads = self.attend(*self.project(x, weights), weights, number)
        return blocks.linear(heads, weights, o_proj=self.hidden_size)

    def project(self, x: Value, weights: Tensors) -> tuple[Value, Value, Value]:
        """Queries, keys and values, before any rotation."""
        wide, narrow = self.num_attention_heads * self.head_size, self.kv_heads * self.head_size
        queries, keys, values = blocks.linears(x, weights, q_proj=wide, k_proj=narrow, v_proj=narrow)
        return queries, keys, values

    def attend(self, queries: Value, keys: Value, values: Value, weights: Tensors, number: int) -> Value:
        rotary = self.rotary(number, self.head_size)
        state = blocks.stored(blocks.rotated(keys, rotary), values, self.head_size)
        # A window that holds the whole context is none, and needs no pages of its own.
        window = self.window(number) if self.window(number) < self.max_position_embeddings else 0
        op = Attend(blocks.rotated(queries, rotary), state, self.attention_scale, window)
        return apply(self.scoring(op, weights))

    def scoring(self, attend: Attend, weights: Tensors) -> Attend:
        """For a family with sinks, or a bound on scores."""
        return attend

    def rotary(self, layer: int, head_size: int) -> Rotary | None:
        if (rope := self.rope(layer)) is None:
            return None
        if (rope, head_size) not in self._rotaries:
            self._rotaries[rope, head_size] = rope.rotary(head_size)
        return self._rotaries[rope, head_size]

    def mlp(self, x: Value, layer_weights: Tensors, number: int) -> Value:
        return blocks.gated_mlp(x, layer_weights / "mlp", self.intermediate_size, self.activation)

    def logits(self, x: Value) -> Value:
        return x

    @property
    def _longrope(self) -> Rope | None:
        ropes = map(self.rope, range(self.num_hidden_layers))
        return next((rope for rope in ropes if rope and rope.rope_type == "longrope"), None)

    @cached_property
    def _rotaries(self) -> dict[tuple[Rope, int], Rotary]:
        return {}


class Sliding(Decoder, kw_only=True):
    """For a family in which some layers see only a window."""

    sliding_window: Window = 4096
    layer_types: list[LayerType] | None = None

    def slides(self, layer: int) -> bool:
        """Where config.json has no layer_types."""
        return True

    def is_sliding(self, layer: int) -> bool:
        return self.layer_types[layer] == "sliding_attention" if self.layer_types else self.slides(layer)

    def window(self, layer: int) -> int:
        return (self.sliding_window or 0) if self.is_sliding(layer) else 0

    def check(self) -> None:
        super().check()
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise LoadError("config.json needs one of its layer_types for each of its num_hidden_layers")
