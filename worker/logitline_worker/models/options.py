"""What the families' configs have in common: their types, and the refusal of what is not implemented."""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta

from logitline_protocol.engine import LoadError
from logitline_worker.graph.ops import Activation

Count = Annotated[int, Meta(gt=0)]
Positive = Annotated[float, Meta(gt=0)]
Layers = Annotated[int, Meta(gt=0, le=10_000)]  # a list of that length is made before any tensor is seen
Window = Annotated[int, Meta(ge=0)] | None

# Options that would change the maths. A family without a field for one implements only this value.
_FIXED: dict[str, object] = {
    "quantization_config": None,
    "rope_interleaved": False,
    "dual_chunk_attention_config": None,
    "attention_chunk_size": None,
    "is_causal": True,
    "use_bidirectional_attention": False,
    "add_cross_attention": False,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "pruned_heads": {},
    "per_layer_config": {},
}
_ACTIVATIONS = {
    "silu": Activation("silu"),
    "swish": Activation("silu"),
    "gelu": Activation("gelu"),
    "gelu_new": Activation("gelu_tanh"),
    "gelu_fast": Activation("gelu_tanh"),
    "gelu_pytorch_tanh": Activation("gelu_tanh"),
}


def refuse_options(options: Mapping[str, Any], implemented: tuple[str, ...] = ()) -> None:
    for name, value in _FIXED.items():
        if name not in implemented and options.get(name) not in (None, value):
            raise LoadError(f"config.json sets {name}, which is not implemented")


def activation_named(key: str, name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise LoadError(f"{key} {name!r:.100} is not implemented; these are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]
