"""Fields of OpenAI, vLLM and SGLang that have no meaning here, and the values at which they ask for nothing.

A request struct names its table in the class variable `idle`, and inherits those of its bases. `null` passes
everywhere, so a field that has no other idle value needs no entry.
"""

from collections.abc import Callable, Mapping

Idle = Mapping[str, tuple[object, ...]]


class _Kind:
    """Equal to all values of one kind."""

    def __init__(self, name: str, includes: Callable[[object], bool]) -> None:
        self._name, self._includes = name, includes

    def __eq__(self, value: object) -> bool:
        return self._includes(value)

    def __str__(self) -> str:
        return self._name


# In SGLang's batches, a list has a value for each prompt.


def _is_empty(value: object) -> bool:
    return all(map(_is_empty, value)) if isinstance(value, list) else value in (None, "", {})


def _is_off(value: object) -> bool:
    return all(map(_is_off, value)) if isinstance(value, list) else value in (None, False)


ANY = (_Kind("any value", lambda _: True),)
EMPTY = (_Kind("an empty value", _is_empty),)
OFF = (_Kind("false", _is_off),)


def _each(values: tuple[object, ...], names: str) -> dict[str, tuple[object, ...]]:
    return dict.fromkeys(names.split(), values)


# Clients send these by habit, at the top of a body for any route.
EVERY_ROUTE: Idle = {
    **_each(ANY, "metadata safety_identifier service_tier store user"),
    "best_of": (1,),
    "tools": ([],),
}

# Labels for a peer's logs, metrics and routing, and the pace of its streams, leave the reply as it is.
_LABELS = _each(ANY, "conversation_id custom_labels external_trace_header routing_key session_id")
_SGLANG_SAMPLING = {**_each(EMPTY, "stop_regex structural_tag watermark"), "stream_interval": ANY}

_SGLANG_REQUEST = {
    **_LABELS,
    **_each(
        EMPTY,
        """bootstrap_host bootstrap_port bootstrap_room extra_key images_config mm_processor_kwargs
        session_params video_config watermark""",
    ),
    **_each(
        OFF,
        """return_flat_raw_output_top_logprobs return_flat_raw_sampling_mask return_hidden_states
        return_prompt_token_ids return_sampling_mask use_audio_in_video""",
    ),
    # These only say how to write what the ones above would ask for.
    **_each(ANY, "return_flat_raw_sampling_mask_b64 return_flat_raw_top_logprobs_b64"),
    **_each((0,), "data_parallel_rank priority routed_dp_rank"),
}

OPENAI_ROUTES: Idle = {
    # OpenAI
    **_each(EMPTY, "functions suffix"),
    "function_call": ("none", "auto"),
    "modalities": (["text"], []),
    "verbosity": ("medium",),
    # vLLM
    **_each(
        EMPTY,
        "chat_template ec_transfer_params kv_transfer_params logits_processors media_io_kwargs prompt_embeds "
        "vllm_xargs",
    ),
    **_each(OFF, "return_mm_kwargs return_prompt_text return_token_offsets watermarking"),
    **_each(ANY, "guided_decoding_backend mm_payload"),
    "repetition_detection": ({}, {"max_pattern_size": 0, "min_pattern_size": 0, "min_count": 0}),
    "thinking_token_budget": (-1,),
    # SGLang
    **_SGLANG_REQUEST,
    **_SGLANG_SAMPLING,
    "doc_split_options": EMPTY,
    **_each(
        OFF,
        """no_stop_trim return_cached_tokens_details return_input_ids_in_sglext return_meta_info
        return_output_ids_in_sglext return_spec_tokens_details""",
    ),
}

TOKENS: Idle = {
    **_each(
        EMPTY,
        "content_parts ec_transfer_params features kv_transfer_params parse_context reasoning_parser_kwargs",
    ),
    **_each(ANY, "reasoning_ended token_offsets"),
    "priority": (0,),
}

TOKEN_SAMPLING: Idle = {
    # These are about vLLM's own work, or say what follows from `stream` and `output_mode`.
    **_each(ANY, "detokenize flat_logprobs output_kind skip_clone skip_reading_prefix_cache"),
    **_each(EMPTY, "extra_args prompt_logprob_token_ids trace_decode_token_ids"),
    **_each((0,), "output_text_buffer_length prompt_logprob_start"),
}

STREAM_OPTIONS: Idle = {"include_internal_content": OFF}

STRUCTURED_OUTPUTS: Idle = {
    **_each(OFF, "disable_additional_properties disable_any_whitespace disable_fallback"),
    "structural_tag": EMPTY,
}

GENERATE: Idle = {
    **_SGLANG_REQUEST,
    **_each(
        EMPTY,
        """audio_data bootstrap_pair_key decode_tp_size encoder_urls image_data input_embeds kv_hints lora_id
        mm_content_hashes mm_hashes mm_routing_labels multi_item_delimiter_indices positional_embed_overrides
        token_ids_logprob_rows token_indices_to_pool video_data""",
    ),
    **_each(
        OFF,
        """background need_wait_for_mm_inputs require_reasoning return_bytes return_entropy
        return_flat_raw_top_logprobs return_indexer_topk""",
    ),
    **_each(ANY, "log_metrics no_logs received_time"),
    "modalities": (*EMPTY, ["text"]),
}

SAMPLING_PARAMS: Idle = {**_SGLANG_SAMPLING, "ebnf_full_assistant": OFF}

SCORE: Idle = {
    **_each(EMPTY, "item_embed_overrides query_embed_overrides"),
    **_each(OFF, "return_pooled_hidden_states return_token_logprobs"),
    "add_special_tokens": (True,),
    "priority": (0,),
    "temperature": (1,),
}

TOKENIZE: Idle = {
    **_each(EMPTY, "chat_template media_io_kwargs mm_processor_kwargs"),
    "return_token_strs": OFF,
    "tool_choice": ("auto",),
}

DETOKENIZE: Idle = {"skip_special_tokens": OFF}

UPDATE: Idle = {
    # No cache outlives the weights that filled it, whatever `flush_cache` says.
    **_each(ANY, "flush_cache recapture_cuda_graph token_step torch_empty_cache"),
    **_each(OFF, "is_async keep_pause"),
    "load_format": ("auto", "safetensors"),
    "manifest": EMPTY,
}

PAUSE: Idle = _each(ANY, "control_id torch_empty_cache")

# Every adapter stays in memory, and is known by its name.
ADAPTER: Idle = {**_each(ANY, "lora_id lora_int_id pinned"), "is_3d_lora_weight": OFF}
