"""Options to lay over the tiny models' configs, in the spellings that published checkpoints have."""

SLIDING, FULL = "sliding_attention", "full_attention"
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LONGROPE = {
    "type": "longrope",
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.5, 1.7],
    "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0],
}
_STRETCHED = {"original_max_position_embeddings": 256}
_PLAIN_GEMMA4 = {"num_kv_shared_layers": 0, "enable_moe_block": False, "attention_k_eq_v": False}

VARIANTS = {
    "linear rope": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "rope_parameters": ("llama", {"rope_scaling": None, "rope_parameters": {"rope_theta": 5e5}}),
    "a window that Llama lacks": ("llama", {"sliding_window": 8, "num_key_value_heads": 6}),
    "biases and exact GELU": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "no window": ("mistral", {"sliding_window": None, "num_key_value_heads": 1}),
    "wide window": ("mistral", {"sliding_window": 130}),
    "window by layer": ("mistral", {"layer_types": [FULL, SLIDING]}),
    "window off": ("qwen2", {"use_sliding_window": False}),
    "window on": (
        "qwen3",
        {"use_sliding_window": True, "sliding_window": 33, "layer_types": [SLIDING, FULL]},
    ),
    "YaRN": ("qwen3", {"rope_scaling": _YARN}),
    "YaRN from the whole context": ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0}}),
    "YaRN untruncated": (
        "qwen3",
        {"rope_scaling": _YARN | {"truncate": False, "beta_fast": 4, "beta_slow": 2}},
    ),
    "YaRN without a factor": ("qwen3", {"rope_scaling": _YARN | {"factor": None}}),
    "YaRN's mscale": ("llama", {"rope_scaling": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}}),
    "YaRN's mscale alone": ("llama", {"rope_scaling": _YARN | {"mscale": 0.7}}),
    "YaRN's attention_factor": ("llama", {"rope_scaling": _YARN | {"attention_factor": 0.8}}),
    "YaRN's original context outside": ("llama", {"rope_scaling": _YARN} | _STRETCHED),
    "YaRN on part of a head": ("gpt_neox", {"rope_scaling": _YARN, "rotary_pct": 0.5}),
    "proportional rope": (
        "llama",
        {"rope_scaling": {"rope_type": "proportional", "partial_rotary_factor": 0.4, "factor": 2.0}},
    ),
    "LongRoPE": ("phi3", {"rope_scaling": LONGROPE} | _STRETCHED),
    "LongRoPE as su": ("phi3", {"rope_scaling": LONGROPE | {"type": "su", "factor": 8.0}} | _STRETCHED),
    "LongRoPE as yarn": (
        "phi3",
        {"rope_scaling": LONGROPE | {"type": "yarn", "attention_factor": 1.3}} | _STRETCHED,
    ),
    "Phi-4": ("phi3", {"sliding_window": None, "partial_rotary_factor": 1.0, "tie_word_embeddings": True}),
    "NeoX in series": ("gpt_neox", {"use_parallel_residual": False, "hidden_act": "gelu_fast"}),
    "NeoX's own keys": ("gpt_neox", {"rotary_pct": 1.0, "rotary_emb_base": 500, "layer_norm_eps": 1e-3}),
    "NeoX tied": (
        "gpt_neox",
        {"tie_word_embeddings": True, "attention_bias": False, "optional": ["_4h.*bias", "4h_.*bias"]},
    ),
    "Gemma 2 unbounded": ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    "Gemma 2 by layer": ("gemma2", {"layer_types": [FULL, FULL, SLIDING, SLIDING], "attention_bias": True}),
    "Gemma 3's thetas": (
        "gemma3_text",
        {"rope_scaling": None, "rope_theta": 3e4, "rope_local_base_freq": 200},
    ),
    "Gemma 3's rope by type": (
        "gemma3_text",
        {"rope_scaling": None, "rope_parameters": {SLIDING: {"rope_theta": 70}, FULL: _YARN}},
    ),
    "Gemma 4 plain": ("gemma4_text", _PLAIN_GEMMA4 | {"hidden_size_per_layer_input": 0}),
    "Gemma 4's last layer": ("gemma4_text", {"layer_types": [SLIDING, FULL, SLIDING, SLIDING, SLIDING]}),
    "Gemma 4's usual layers": ("gemma4_text", _PLAIN_GEMMA4 | {"layer_types": None, "num_hidden_layers": 8}),
    "Gemma 4 with equal heads": ("gemma4_text", {"global_head_dim": 16, "attention_k_eq_v": False}),
    "Gemma 4's per_layer_config": (
        "gemma4_text",
        {"per_layer_config": {layer: {"head_dim": 48, "num_key_value_heads": 3} for layer in ("2", "04")}},
    ),
    "Gemma 4 that sees images whole": ("gemma4_text", {"use_bidirectional_attention": "vision"}),
    "OLMo 2 with one head of keys": ("olmo2", {"num_key_value_heads": 1, "attention_bias": True}),
    "OLMo 3's theta": ("olmo3", {"rope_theta": 1e3, "layer_types": [FULL, SLIDING, FULL, SLIDING]}),
    "SmolLM3's list": ("smollm3", {"no_rope_layers": [0, 1, 1, 0], "use_sliding_window": True}),
    "SmolLM3's interval": ("smollm3", {"no_rope_layer_interval": 2, "layer_types": [SLIDING, FULL] * 2}),
    "Granite with biases": (
        "granite",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "Granite 4 without rope": ("granitemoehybrid", {"position_embedding_type": "nope"}),
}
