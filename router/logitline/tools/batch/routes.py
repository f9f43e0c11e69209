"""The routes that a row may name: where each takes a seed, and what in its reply differs from run to run."""

from collections.abc import Hashable, Iterator
from typing import Any

Json = dict[str, Any]

_SEEDED_AT_THE_TOP = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
_SEED_IN_SAMPLING_PARAMS = {"/generate": "sampling_seed", "/inference/v1/generate": "seed"}
ROUTES = (*_SEEDED_AT_THE_TOP, "/v1/decisions", "/v1/score", *_SEED_IN_SAMPLING_PARAMS)

_CIRCUMSTANCES = (
    "created",
    "created_at",
    "e2e_latency",
    "cached_tokens",
    "cache_write_tokens",
    "cache_miss_count",
)
_NESTED = (
    "choices",
    "meta_info",
    "weight_versions",
    "usage",
    "prompt_tokens_details",
    "input_tokens_details",
)


def pinned(path: str, body: Json, seed: int, name: str) -> Json:
    """The body with this seed and this name, unless it has its own. The server would draw both."""
    if key := _SEED_IN_SAMPLING_PARAMS.get(path):
        given = _or(body, "sampling_params", {})["sampling_params"]
        seeded = (
            [_or(each, key, seed) for each in given] if isinstance(given, list) else _or(given, key, seed)
        )
        body = body | {"sampling_params": seeded}
    elif path in _SEEDED_AT_THE_TOP:
        body = _or(body, "seed", seed)
    if path == "/generate":
        return body if body.get("rid") else body | {"rid": name}
    is_named = body.get("request_id") or body.get("rid")
    return body if is_named or path == "/v1/decisions" else body | {"request_id": name}


def model_of(body: Json) -> Hashable:
    """Of a body that was served. /generate may name an adapter for each prompt."""
    adapters = body.get("lora_path")
    return body.get("model"), frozenset(adapters if isinstance(adapters, list) else [adapters])


def settle(reply: Any) -> None:
    """Set to 0 what depends on the clock or on a cache."""
    for part in _parts(reply):
        part |= dict.fromkeys(part.keys() & _CIRCUMSTANCES, 0)


def was_aborted(reply: Any) -> bool:
    return any(
        part.get("finish_reason") in ("abort", {"type": "abort"})
        or part.get("status") == "cancelled"
        or (part.get("type"), part.get("stop_reason")) == ("message", "abort")
        for part in _parts(reply)
    )


def fingerprints(reply: Any) -> frozenset[str]:
    return frozenset(part["system_fingerprint"] for part in _parts(reply) if "system_fingerprint" in part)


def output_tokens(reply: Any) -> int:
    return sum(
        int(part.get(key, 0)) for part in _parts(reply) for key in ("completion_tokens", "output_tokens")
    )


def _parts(value: Any) -> Iterator[Json]:
    """The objects that describe a reply. Those that hold a user's or the model's JSON are not among them."""
    if isinstance(value, list):
        for each in value:
            yield from _parts(each)
    elif isinstance(value, dict):
        yield value
        for key in _NESTED:
            yield from _parts(value.get(key))


def _or(fields: Any, key: str, default: object) -> Any:
    """What is no object is left for the server to refuse."""
    return fields | {key: default} if isinstance(fields, dict) and fields.get(key) is None else fields
