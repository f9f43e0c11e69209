"""The sampling of TRL's GRPOTrainer, in the words of `/generate`."""

import hashlib
from collections.abc import Mapping
from typing import Any

_SAME_NAME = {
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "max_new_tokens",
    "min_new_tokens",
}
_RENAMED = {"eos_token_id": "stop_token_ids", "stop_strings": "stop"}
_WITHOUT_EFFECT = {"bos_token_id", "pad_token_id", "cache_implementation", "use_cache"}

# All are sent, since a server may have been told to fill in the checkpoint's defaults.
_UNFILTERED = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


def sampling_params(generation_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """`generation_kwargs` is what the trainer would have given to transformers' `generate`."""
    given = {name: value for name, value in generation_kwargs.items() if value is not None}
    known = {*_SAME_NAME, *_RENAMED, *_WITHOUT_EFFECT, "do_sample"}
    if unknown := sorted(given.keys() - known):
        raise ValueError(f"logitline's rollouts cannot honour `generation_kwargs`: {', '.join(unknown)}.")
    if "max_new_tokens" not in given:
        raise ValueError("logitline's rollouts need a `max_completion_length`.")

    # The trainer takes a reply that ends in any other id than its own for a truncated one.
    params: dict[str, Any] = _UNFILTERED | {"ignore_eos": True}
    params |= {name: given[name] for name in _SAME_NAME & given.keys()}
    for name in _RENAMED.keys() & given.keys():
        params[_RENAMED[name]] = [given[name]] if isinstance(given[name], int | str) else list(given[name])
    if not given.get("do_sample", True):
        params["top_k"] = 1  # unlike temperature 0, this leaves the logprobs at the trainer's temperature
    return params


def rollout_seed(run_seed: int, phase: str, step: int, row: int) -> int:
    """A hash, since with a sum the runs from neighbouring seeds would share most of their draws."""
    digest = hashlib.sha256(f"{run_seed} {phase} {step} {row}".encode()).digest()
    return int.from_bytes(digest[:6])
