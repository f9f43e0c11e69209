"""What a fingerprint covers. It changes when the bits do, and with no change to the code's structure."""

import hashlib
import re
from typing import Any

import msgspec

from logitline_worker.checkpoint.tensors import Tensors
from logitline_worker.models.decoder import Decoder

# The first release had one encoding for its five families. Stored scores and rolling upgrades hold its
# fingerprints, so whatever it could serve keeps that encoding, and these lists never change.
_FIRST_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gpt2")
_FIRST_ACTIVATIONS = {"silu": "silu", "gelu_tanh": "gelu"}
_FIRST_ROPE_TYPES = ("default", "linear", "llama3")
_FIRST_ROPE_KEYS = (
    *("rope_theta", "rope_type", "factor", "low_freq_factor", "high_freq_factor"),
    "original_max_position_embeddings",
)
# Tensors were hashed in this order of groups, and within a group all weights before all biases.
_FIRST_ORDER = (
    *(("embed_tokens", "wte"), ("lm_head",), ("wpe",), ("input_layernorm", "ln_1")),
    *(("q_proj", "k_proj", "v_proj", "c_attn"), ("q_norm",), ("k_norm",), ("o_proj", "attn.c_proj")),
    *(("post_attention_layernorm", "ln_2"), ("gate_proj", "up_proj", "c_fc"), ("down_proj", "mlp.c_proj")),
    ("norm", "ln_f"),
)


def fingerprint(identity: str, decoder: Decoder, weights: Tensors) -> str:
    """`identity` is the back end's, and the graph has been built from `weights`."""
    if (description := _first_description(decoder)) is not None:
        order = sorted(weights.taken, key=_first_place)
        covered = msgspec.json.encode((identity, description, weights.digest(order)))
    else:
        parts = (identity, decoder.describe(), weights.digest(sorted(weights.taken)))
        covered = msgspec.json.encode(parts, order="sorted")
    return hashlib.sha256(covered).hexdigest()[:16]


def _first_description(decoder: Decoder) -> dict[str, Any] | None:
    family = decoder.model_types[0]
    if family not in _FIRST_FAMILIES or decoder.activation.name not in _FIRST_ACTIVATIONS:
        return None
    rope = decoder.rope(0)
    if rope and (rope.rope_type not in _FIRST_ROPE_TYPES or rope.partial_rotary_factor != 1 or rope.divisors):
        return None
    return {
        "family": family,
        "vocabulary": decoder.vocab_size,
        "context": decoder.max_position_embeddings,
        "hidden_size": decoder.hidden_size,
        "intermediate_size": decoder.intermediate_size,
        "heads": decoder.num_attention_heads,
        "kv_heads": decoder.kv_heads,
        "head_size": decoder.head_size,
        "windows": [decoder.window(layer) for layer in range(decoder.num_hidden_layers)],
        "activation": _FIRST_ACTIVATIONS[decoder.activation.name],
        "epsilon": decoder.rms_norm_eps,
        "rope": rope and {key: getattr(rope, key) for key in _FIRST_ROPE_KEYS},
        "tied": decoder.tie_word_embeddings,
    }


def _first_place(name: str) -> tuple[bool, int, int, bool, int]:
    module = "." + name.rpartition(".")[0]
    group, member = next(
        (group, member)
        for group, members in enumerate(_FIRST_ORDER)
        for member, ending in enumerate(members)
        if module.endswith(f".{ending}")
    )
    layer = re.search(r"\.(\d+)\.", name)
    return (
        group == len(_FIRST_ORDER) - 1,
        int(layer[1]) if layer else -1,
        group,
        name.endswith("bias"),
        member,
    )
