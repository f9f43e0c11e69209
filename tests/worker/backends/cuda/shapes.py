"""Configs of the size that is served, cut to a layer of each kind. Together they have every op."""

_WIDE = {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 2}
SHAPES = {
    "qwen3-8b": _WIDE
    | {"model_type": "qwen3", "vocab_size": 151_936, "intermediate_size": 12_288, "num_key_value_heads": 8},
    "olmo2-7b": _WIDE | {"model_type": "olmo2", "vocab_size": 100_352, "intermediate_size": 11_008},
    "gemma2-9b": {
        "model_type": "gemma2",
        "hidden_size": 3584,
        "intermediate_size": 14_336,
        "num_hidden_layers": 2,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
    },
    "gemma4-26b": {
        "model_type": "gemma4_text",
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_hidden_layers": 2,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "final_logit_softcapping": 30.0,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "vocab_size": 201_088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 2,
        "num_attention_heads": 64,
        "num_local_experts": 32,
    },
    "qwen3.5-35b": {
        "model_type": "qwen3_5_moe_text",
        "vocab_size": 248_320,
        "hidden_size": 2048,
        "num_hidden_layers": 2,
        "num_attention_heads": 16,
        "full_attention_interval": 2,
    },
    "granite-3b-a800m": {
        "model_type": "granitemoe",
        "vocab_size": 49_155,
        "hidden_size": 1536,
        "intermediate_size": 512,
        "num_hidden_layers": 2,
        "num_attention_heads": 24,
        "num_key_value_heads": 8,
        "num_local_experts": 40,
        "num_experts_per_tok": 8,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
    },
}
_EXPERTS = {"route", "order", "mix", "pointwise"}
# Beside a dense model's.
FURTHER_KERNELS = {
    "olmo2-7b": {"pointwise"},
    "gemma2-9b": {"pointwise"},
    "gemma4-26b": _EXPERTS,
    "gpt-oss-20b": _EXPERTS,
    "qwen3.5-35b": _EXPERTS | {"convolve", "delta_rule"},
    "granite-3b-a800m": _EXPERTS,
}
