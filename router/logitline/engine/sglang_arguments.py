"""The arguments of SGLang's Engine: each is translated, or changes no result and passes, or is refused."""

import os
from fnmatch import fnmatchcase
from typing import Any

from logitline.errors import StartupError

# Ours are keys of a [[replicas]] table.
_RENAMED = {
    "chunked_prefill_size": "step_tokens",
    "context_length": "context",
    "dp_size": "count",
    "max_running_requests": "slots",
    "max_total_tokens": "kv_tokens",
    "speculative_draft_model_path": "draft_model",
    "tp_size": "tensor_parallel",
}
_DTYPES = {"auto": None, "half": "float16", "float": "float32"}

# SGLang's kernels, scheduling, logs and ports; and switches for what is always on here, or never done.
_IDLE = """
    *_backend *cuda_graph* *torch_compile* *watchdog_timeout admin_api_key api_key
    decode_log_interval disable_chunked_prefix_cache disable_custom_all_reduce disable_flashinfer_autotune
    disable_hybrid_swa_memory disable_overlap_schedule disable_radix_cache dist_init_addr dist_timeout
    enable_cache_report enable_custom_logit_processor enable_deterministic_inference enable_metrics
    enable_mixed_chunk enable_p2p_check enable_tokenizer_batch_encode host load_balance_method log_*
    max_prefill_tokens nccl_port num_continuous_decode_steps page_size port radix_eviction_policy
    schedule_conservativeness schedule_policy skip_server_warmup skip_tokenizer_init sleep_on_idle
    stream_interval tokenizer_mode *tokenizer_worker_num trust_remote_code warmups weight_loader_*
"""

# Adapters of any rank and number, and routed experts, need no preparation here.
_ALWAYS_READY = """
    enable_lora enable_lora_overlap_loading enable_return_routed_experts lora_backend lora_eviction_policy
    lora_target_modules max_loaded_loras max_lora_chunk_size max_lora_rank max_loras_per_batch
"""

_ONE_WAY = "use `tp_size` to split a model over devices, or `replicas` for several copies"
_AS_SAVED = "weights are served as the checkpoint has them; give a `model_path` that is saved that way"
_FORMATS = "the format follows from the model; use `response_template` to name another"
# For patterns of names: the values that ask for nothing, beside None and False, and the way to go on.
_REFUSED: dict[str, tuple[tuple[object, ...], str]] = {
    "pp_size ep_size *cp_size *_dp_size *_tp_size enable_dp_*": ((1,), _ONE_WAY),
    "nnodes": ((1,), "use `config` with the `address` of each remote worker"),
    "node_rank disaggregation_*": (("null",), "use `config` with the `address` of each remote worker"),
    "load_format": (("auto", "safetensors", "gguf"), _AS_SAVED),
    "quantization* modelopt_* model_loader_extra_config": (("{}", "gguf"), _AS_SAVED),
    "kv_cache_dtype": (("auto",), "use `dtype` on CUDA, or `kv_tokens` for a smaller cache"),
    "model_impl": (("auto", "sglang"), "only logitline's own model code runs; leave it out"),
    "json_model_override_args": (("{}",), "edit config.json in a copy of the model, or use `context`"),
    "download_dir": ((), "set the variable HF_HUB_CACHE"),
    "*lora*": (([],), "give adapters as `lora`, or to `load_lora_adapter`"),
    "speculative_*": (("NGRAM", "STANDALONE"), "drafts size themselves; use `speculation` and `draft_model`"),
    "*chat_template hf_chat_template_name completion_template": (
        (),
        "use `tokenizer` to name a folder that has the template",
    ),
    "default_chat_template_kwargs": (({},), "give `chat_template_kwargs` in each call"),
    "tool_call_parser reasoning_parser": (("auto",), _FORMATS),
    "preferred_sampling_params": (({},), 'give them in each call, or use `sampling_defaults="model"`'),
    "allow_auto_truncate": ((), "cut the ids yourself, or give `truncate_prompt_tokens` in a chat"),
    "weight_version": (("default",), "name a version in `update_weights_from_disk`"),
    "max_queued_requests": ((), "use `config`, which has it under [fleet]"),
    "enable_priority_scheduling": ((), "requests are served in the order of their arrival; leave it out"),
    "enable_memory_saver enable_*cpu_backup": ((), "use `shutdown` to give the memory back"),
    "cpu_offload_gb enable_hierarchical_cache hicache_*": ((), "use `kv_tokens` to size the cache"),
    "constrained_json_*": ((), "use `regex` or `ebnf` in a call to fix the whitespace"),
    "is_embedding enable_multimodal enable_return_* mm_*": (
        (),
        "only tokens and logprobs are served",
    ),
}


def worker_keys(arguments: dict[str, Any]) -> dict[str, Any]:
    """As keys of a [[replicas]] table. What is not SGLang's stays, for the config to judge."""
    keys = {
        name: value for name, value in arguments.items() if value is not None and not _is_idle(name, value)
    }
    if keys.get("chunked_prefill_size") == -1:  # no chunks, which give the same bits
        del keys["chunked_prefill_size"]
    for theirs, ours in _RENAMED.items():
        if theirs in keys:
            if ours in keys:
                name = "replicas" if ours == "count" else ours
                raise StartupError(f"`{theirs}` is another name for `{name}`: give only one")
            keys[ours] = keys.pop(theirs)
    if isinstance(dtype := keys.get("dtype"), str):
        keys["dtype"] = _DTYPES.get(dtype, dtype)
    if isinstance(draft := keys.get("draft_model"), os.PathLike):
        keys["draft_model"] = os.fspath(draft)
    _choose_gpus(keys)
    on_a_gpu = keys.get("device") == "cuda" or "gpus" in keys
    # Its caller may need the rest of that GPU for a trainer.
    if keys.pop("mem_fraction_static", None) is not None and on_a_gpu and "kv_tokens" not in keys:
        raise StartupError("`mem_fraction_static` is not supported on a GPU: size the cache with `kv_tokens`")
    return keys


def _is_idle(name: str, value: object) -> bool:
    """Raises for a value that asks for what is absent."""
    if name in _RENAMED:
        return False
    if _matches(name, _ALWAYS_READY):
        return True
    for patterns, (idle, instead) in _REFUSED.items():
        if _matches(name, patterns):
            if value not in (False, *idle):
                raise StartupError(f"`{name}` cannot be {value!r:.100}: {instead}")
            return True
    return _matches(name, _IDLE)


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


def _choose_gpus(keys: dict[str, Any]) -> None:
    first, step = keys.pop("base_gpu_id", 0), keys.pop("gpu_id_step", 1)
    if (first, step) == (0, 1):
        return
    count, ranks = keys.pop("count", 1), keys.get("tensor_parallel", 1)
    if "gpus" in keys or not all(isinstance(number, int) for number in (first, step, count, ranks)):
        raise StartupError("`base_gpu_id` and `gpu_id_step` take whole numbers, and cannot go with `gpus`")
    keys["gpus"] = [first + step * number for number in range(count * ranks)]
