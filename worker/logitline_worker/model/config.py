"""Read config.json into the one architecture that covers every supported family."""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from logitline_protocol.engine import LoadError
from logitline_worker.kernels.interface import Activation, CacheShape

_FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
}
# transformers' defaults for a key that config.json leaves out, where families differ.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
}
# Options that would change the maths, each with the one value that is implemented.
_FIXED_OPTIONS: dict[str, object] = {
    "quantization_config": None,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "dual_chunk_attention_config": None,
    "attention_chunk_size": None,
    "is_causal": True,
    "use_bidirectional_attention": False,
    "add_cross_attention": False,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "pruned_heads": {},
}
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
}
_SIZE_MULTIPLE = 16

_Count = Annotated[int, Meta(gt=0)]
_Layers = Annotated[int, Meta(gt=0, le=10_000)]  # a list of that length is made before any tensor is seen
_Positive = Annotated[float, Meta(gt=0)]


class Rope(Struct, frozen=True):
    rope_theta: _Positive
    rope_type: str = "default"
    factor: _Positive = 1.0
    low_freq_factor: _Positive = 1.0
    high_freq_factor: _Positive = 4.0
    original_max_position_embeddings: _Count = 8192


class Architecture(Struct, frozen=True, kw_only=True):
    """All of a config that decides the maths. Biases are used where the checkpoint has them."""

    family: str
    vocabulary: int
    context: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int, ...]  # one a layer; 0 attends to everything
    activation: Activation
    epsilon: float
    rope: Rope | None  # without it, positions are learned
    tied: bool

    @property
    def cache_shape(self) -> CacheShape:
        return CacheShape(len(self.windows), self.heads, self.kv_heads, self.head_size, self.hidden_size)


class _LlamaConfig(Struct, kw_only=True):
    model_type: str
    vocab_size: _Count
    hidden_size: _Count
    intermediate_size: _Count
    num_hidden_layers: _Layers
    num_attention_heads: _Count
    max_position_embeddings: _Count
    num_key_value_heads: _Count | None = None
    head_dim: _Count | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    sliding_window: Annotated[int, Meta(ge=0)] | None = 4096
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None


class _Gpt2Config(Struct):
    vocab_size: _Count = 50257
    n_positions: _Count = 1024
    n_embd: _Count = 768
    n_layer: _Layers = 12
    n_head: _Count = 12
    n_inner: _Count | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    tie_word_embeddings: bool = True


def read_architecture(config: dict[str, Any]) -> Architecture:
    """Raises LoadError, naming the architecture or option that cannot be served."""
    family = str(config.get("model_type"))
    named = config.get("architectures") or [_FAMILIES.get(family, family)]
    if family not in _FAMILIES or not _predicts_tokens(named, family, own_code="auto_map" in config):
        supported = ", ".join(_FAMILIES.values())
        raise LoadError(
            f"the architecture {named!a:.200} (model_type {family!a:.100}) is not supported; "
            f"these are: {supported}"
        )
    _refuse_options(config)
    try:
        if family == "gpt2":
            architecture = _from_gpt2(msgspec.convert(config, _Gpt2Config))
        else:
            architecture = _from_llama(msgspec.convert(_DEFAULTS[family] | config, _LlamaConfig))
    except (msgspec.ValidationError, UnicodeError) as error:
        raise LoadError(f"config.json cannot be used: {error}") from None
    for name in "hidden_size", "intermediate_size", "head_size":
        if (size := getattr(architecture, name)) <= 0 or size % _SIZE_MULTIPLE:
            raise LoadError(f"a {name} of {size} is not supported: it must be a multiple of {_SIZE_MULTIPLE}")
    if architecture.heads % architecture.kv_heads:
        raise LoadError("config.json needs a num_key_value_heads that divides num_attention_heads")
    return architecture


def _predicts_tokens(classes: object, family: str, own_code: bool) -> bool:
    """transformers goes by model_type, so the class may be a trainer's wrapper, or the base model."""
    if own_code or not isinstance(classes, list):
        return classes == [_FAMILIES[family]]
    pattern = f"CausalLM|LMHead|DoubleHeads|{family}Model$"
    return any(isinstance(name, str) and re.search(pattern, name, re.IGNORECASE) for name in classes)


def _refuse_options(options: dict[str, Any]) -> None:
    for name, implemented in _FIXED_OPTIONS.items():
        if options.get(name) not in (None, implemented):
            raise LoadError(f"config.json sets {name}, which is not implemented")


def _activation(key: str, name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise LoadError(f"{key} {name!r:.100} is not implemented; these are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def _rope(config: _LlamaConfig) -> Rope:
    given = config.rope_scaling or config.rope_parameters or {}
    _refuse_options(given)
    defaults = {
        "rope_theta": config.rope_theta,
        "rope_type": given.get("type", "default"),
        "original_max_position_embeddings": config.max_position_embeddings,
    }
    rope = msgspec.convert(defaults | given, Rope)
    if rope.rope_type not in {"default", "linear", "llama3"}:
        raise LoadError(
            f"rope_type {rope.rope_type!r:.100} is not implemented; these are: default, linear, llama3"
        )
    return rope


def _windows(config: _LlamaConfig) -> tuple[int, ...]:
    layers, window = range(config.num_hidden_layers), config.sliding_window or 0
    if config.model_type == "llama" or not (config.model_type == "mistral" or config.use_sliding_window):
        sliding = [False for _ in layers]
    elif config.layer_types:
        sliding = [kind == "sliding_attention" for kind in config.layer_types]
    else:
        sliding = [config.model_type == "mistral" or layer >= config.max_window_layers for layer in layers]
    return tuple(window if slides else 0 for slides in sliding)


def _from_llama(config: _LlamaConfig) -> Architecture:
    return Architecture(
        family=config.model_type,
        vocabulary=config.vocab_size,
        context=config.max_position_embeddings,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_size=config.head_dim or config.hidden_size // config.num_attention_heads,
        windows=_windows(config),
        activation=_activation("hidden_act", config.hidden_act),
        epsilon=config.rms_norm_eps,
        rope=_rope(config),
        tied=config.tie_word_embeddings,
    )


def _from_gpt2(config: _Gpt2Config) -> Architecture:
    return Architecture(
        family="gpt2",
        vocabulary=config.vocab_size,
        context=config.n_positions,
        hidden_size=config.n_embd,
        intermediate_size=config.n_inner or 4 * config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_size=config.n_embd // config.n_head,
        windows=(0,) * config.n_layer,
        activation=_activation("activation_function", config.activation_function),
        epsilon=config.layer_norm_epsilon,
        rope=None,
        tied=config.tie_word_embeddings,
    )
