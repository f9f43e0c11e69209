"""Turn a reply into what a pin holds of it."""

import re

API_KEY, ADMIN_KEY = "for-clients", "for-trainers"

# Times, and counts that depend on what ran before. Only their types are held.
_VARYING = {"created", "e2e_latency", "cached_tokens", "cache_miss_count", "pid", "served"}
_VARYING |= {"cache_write_tokens", "running", "waiting", "pages_used"}
# Their rows are keyed by token, so a new key or another order is a change.
_TABLES = {"top_logprobs", "prompt_logprobs"}


def lasting(value, folder=None, key=None):
    """Without random ids, times, cache counts and the name of the checkpoints' folder."""
    if key in _VARYING:
        return type(value).__name__
    match value:
        case dict() if key in _TABLES and all(isinstance(each, float | dict) for each in value.values()):
            return [[token, lasting(entry)] for token, entry in value.items()]
        case dict():
            return {name: lasting(each, folder, name) for name, each in value.items()}
        case list():
            return [lasting(each, folder, key) for each in value]
        case tuple():
            return {"tuple": lasting(list(value), folder)}
        case str() if key == "id":
            return re.sub("[0-9a-f]{32}", "ID", value)
        case str() if folder:
            return value.replace(str(folder), "FOLDER")
    return value
