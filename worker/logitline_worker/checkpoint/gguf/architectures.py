"""For each of GGUF's architectures: the config that it stands for, and how its converter moved rows."""

from collections.abc import Callable
from typing import NamedTuple

from logitline_worker.checkpoint.gguf import orders
from logitline_worker.checkpoint.gguf.metadata import Config, Count, Metadata, Positive, Size
from logitline_worker.graph.weight import Weight


class Architecture(NamedTuple):
    config: Callable[[Metadata], Config]
    restored: Callable[[str, Weight, Config], Weight] = lambda name, weight, config: weight
    unused: str = ""  # a pattern for tensors that change no logit


def _llama(file: Metadata) -> Config:
    window = {"sliding_window": file.get("attention.sliding_window", Size, 0)}
    if file.get("expert_count", Size, 0):
        return file.decoder("mixtral") | file.experts() | window
    return file.decoder("mistral" if window["sliding_window"] else "llama") | window


def _smollm3(file: Metadata) -> Config:
    turns = file.by_layer("attention.rope_pattern", bool, None)
    return file.decoder("smollm3") | {"no_rope_layers": None if None in turns else list(map(int, turns))}


def _qwen3_moe(file: Metadata) -> Config:
    return file.decoder("qwen3_moe") | _qwen_experts(file) | {"norm_topk_prob": True}


def _qwen_experts(file: Metadata) -> Config:
    return {
        "num_experts": file.get("expert_count"),
        "num_experts_per_tok": file.get("expert_used_count"),
        "moe_intermediate_size": file.in_all_layers("expert_feed_forward_length"),
    }


def _qwen3_5(file: Metadata, model_type: str = "qwen3_5_text") -> Config:
    recurrent, heads = file.by_layer("attention.recurrent_layers", bool, None), file.get("ssm.time_step_rank")
    types = ["linear_attention" if each else "full_attention" for each in recurrent]
    return file.decoder(model_type) | {
        "layer_types": None if None in recurrent else types,
        "full_attention_interval": file.get("full_attention_interval", Count, 4),
        "linear_conv_kernel_dim": file.get("ssm.conv_kernel"),
        "linear_key_head_dim": file.get("ssm.state_size"),
        "linear_num_key_heads": file.get("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": file.get("ssm.inner_size") // heads,
    }


def _qwen3_5_moe(file: Metadata) -> Config:
    shared = {"shared_expert_intermediate_size": file.get("expert_shared_feed_forward_length")}
    return _qwen3_5(file, "qwen3_5_moe_text") | _qwen_experts(file) | shared


def _gemma(file: Metadata, model_type: str, layers_of_27b: int) -> Config:
    """No key has the scale of scores, which is that of the head's size in all but the largest model."""
    config = file.decoder(model_type)
    is_largest = file.layers == layers_of_27b
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_largest else config["head_dim"]
    return config | {"query_pre_attn_scalar": scalar}


def _gemma2(file: Metadata) -> Config:
    usual = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    bounds = {key: file.get(key, float, default) or None for key, default in usual.items()}
    return _gemma(file, "gemma2", 46) | file.windows(2, 4096) | bounds


def _gemma3(file: Metadata) -> Config:
    return _gemma(file, "gemma3_text", 62) | file.windows(6) | file.ropes_by_type(1e4)


def _gemma4(file: Metadata) -> Config:
    config = file.sizes() | file.windows(6) | file.ropes_by_type(1e4)
    slides = [each == "sliding_attention" for each in config["layer_types"]]
    widths, shared = file.by_layer("feed_forward_length"), file.get("attention.shared_kv_layers", Size, 0)
    heads = [
        {"num_key_value_heads": count, "head_dim": file.head_size("_swa" if sliding else "")}
        for count, sliding in zip(file.by_layer("attention.head_count_kv"), slides, strict=True)
    ]
    config |= heads[0] | {
        "model_type": "gemma4_text",
        "per_layer_config": {str(layer): own for layer, own in enumerate(heads)},
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_kv_shared_layers": shared,
        "attention_k_eq_v": any(
            not file.shape(f"blk.{n}.attn_v.weight") for n in range(file.layers - shared)
        ),
        "rms_norm_eps": file.get("attention.layer_norm_rms_epsilon", Positive),
        "final_logit_softcapping": file.get("final_logit_softcapping", float, 0) or None,
        "hidden_size_per_layer_input": file.get("embedding_length_per_layer_input", Size, 0),
    }
    if table := file.shape("per_layer_token_embd.weight"):
        config["vocab_size_per_layer_input"] = table[0]
    if file.shape("blk.0.ffn_gate_inp.weight"):
        config |= _qwen_experts(file) | {
            "enable_moe_block": True,
            "top_k_experts": file.get("expert_used_count"),
        }
    return config


def _phi3(file: Metadata) -> Config:
    return file.decoder("phi3") | {
        "sliding_window": file.get("attention.sliding_window", Size, 0),
        "original_max_position_embeddings": file.get("rope.scaling.original_context_length", Count, None),
    }


def _olmo(file: Metadata) -> Config:
    if not (windows := file.windows(4))["sliding_window"]:
        return file.decoder("olmo2")
    return file.decoder("olmo3") | windows | file.ropes_by_type(file.rope()["rope_theta"])


def _granite(file: Metadata) -> Config:
    config = file.decoder("granite") | {
        "embedding_multiplier": file.get("embedding_scale", Positive, 1.0),
        "attention_multiplier": file.get("attention.scale", Positive),
        "residual_multiplier": file.get("residual_scale", Positive, 1.0),
        "logits_scaling": file.get("logit_scale", Positive),
    }
    turns = file.get("rope.scaling.finetuned", bool, True)  # which is Granite's switch for rope
    if file.get("expert_count", Size, 0):
        if not turns:
            raise file.refusal(
                "rope.scaling.finetuned", "turns rope off, which is not implemented with experts"
            )
        return config | file.experts() | {"model_type": "granitemoe"}
    if turns and not file.get("ssm.state_size", Size, 0):
        return config
    # Granite 4.0 keeps the sizes of Mamba layers where it has none, and its adapters have other names.
    file.ignore(*(f"ssm.{key}" for key in ("conv_kernel", "state_size", "group_count", "inner_size")))
    file.ignore("ssm.time_step_rank", "expert_used_count")
    return config | {
        "model_type": "granitemoehybrid",
        "layer_types": ["attention"] * file.layers,
        "num_local_experts": 0,
        "position_embedding_type": "rope" if turns else None,
        "shared_intermediate_size": file.get("expert_shared_feed_forward_length"),
    }


def _gpt2(file: Metadata) -> Config:
    return file.sizes() | {
        "model_type": "gpt2",
        "n_layer": file.layers,
        "n_positions": file.get("context_length"),
        "n_embd": file.get("embedding_length"),
        "n_head": file.get("attention.head_count"),
        "n_inner": file.get("feed_forward_length"),
        "layer_norm_epsilon": file.get("attention.layer_norm_epsilon", Positive),
    }


def _gpt_neox(file: Metadata) -> Config:
    return file.sizes() | {
        "model_type": "gpt_neox",
        "intermediate_size": file.get("feed_forward_length"),
        "layer_norm_eps": file.get("attention.layer_norm_epsilon", Positive),
        "use_parallel_residual": file.get("use_parallel_residual", bool),
        "rope_parameters": file.rope(),
    }


def _gpt_oss(file: Metadata) -> Config:
    config = file.decoder("gpt_oss") | file.experts() | file.windows(2)
    if (rope := config["rope_parameters"]).get("truncate", False) is None:
        rope["truncate"] = False  # as in the published models, whose files are older than the key
    return config | {"intermediate_size": file.in_all_layers("expert_feed_forward_length")}


ARCHITECTURES = {
    "llama": Architecture(_llama, orders.rotary_halves),
    "smollm3": Architecture(_smollm3, orders.rotary_halves),
    "granite": Architecture(_granite, orders.rotary_halves),
    "granitemoe": Architecture(_granite, orders.rotary_halves),
    "qwen2": Architecture(lambda file: file.decoder("qwen2")),
    "qwen3": Architecture(lambda file: file.decoder("qwen3")),
    "qwen3moe": Architecture(_qwen3_moe),
    "qwen35": Architecture(_qwen3_5, orders.grouped_value_heads),
    "qwen35moe": Architecture(_qwen3_5_moe, orders.grouped_value_heads),
    "gemma2": Architecture(_gemma2),
    "gemma3": Architecture(_gemma3),
    "gemma4": Architecture(_gemma4, unused=r"\.attn_(k|v|k_norm)\.weight$"),
    "phi3": Architecture(_phi3),
    "olmo2": Architecture(_olmo),
    "gpt2": Architecture(_gpt2),
    "gptneox": Architecture(_gpt_neox, orders.by_head),
    "gpt-oss": Architecture(_gpt_oss),
}
