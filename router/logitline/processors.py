"""Custom logit processors: the base class and two examples. They run in the worker, on torch tensors."""

import math
from abc import ABC, abstractmethod
from typing import Any


class CustomLogitProcessor(ABC):
    """A pure function of one row's logits, ids and parameters. It is made without arguments."""

    @abstractmethod
    def __call__(self, logits: Any, custom_param_list: list[dict[str, Any]]) -> Any:
        """Return the logits, a float32 tensor of shape [1, vocab], which may be changed in place.

        `custom_param_list[0]` is the request's `custom_params`, plus "__req__": an object with the lists
        `origin_input_ids` and `output_ids`.
        """

    @classmethod
    def to_str(cls) -> str:
        """What a request sends as `custom_logit_processor`. It is a name, never code."""
        return cls.__name__

    @classmethod
    def from_str(cls, name: str) -> "CustomLogitProcessor":
        """An instance of the imported subclass whose `to_str` gives this name."""
        candidates = [cls]
        while candidates:
            candidate = candidates.pop()
            if candidate.to_str() == name:
                return candidate()
            candidates += candidate.__subclasses__()
        raise ValueError(f"no subclass of {cls.__name__} is named {name!r}")


class ThinkingBudget(CustomLogitProcessor):
    """Force `end_token_id` once a thought has `thinking_budget` tokens.

    The thought opens at the last `start_token_id` of the prompt or output or, without that parameter, at the
    start of the output.
    """

    def __call__(self, logits: Any, custom_param_list: list[dict[str, Any]]) -> Any:
        for row, params in zip(logits, custom_param_list, strict=True):
            budget = _integer(params, "thinking_budget", 0)
            end = _integer(params, "end_token_id", 0, len(row) - 1)
            thought = params["__req__"].output_ids
            if "start_token_id" in params:
                start = _integer(params, "start_token_id", 0, len(row) - 1)
                ids = [*params["__req__"].origin_input_ids, *thought]
                if start not in ids:
                    continue
                thought = ids[len(ids) - ids[::-1].index(start) :]
            if len(thought) >= budget and end not in thought:
                row[:] = -math.inf
                row[end] = 0.0
        return logits


class NoRepeatNGram(CustomLogitProcessor):
    """Ban each token that would repeat a run of `ngram_size` ids of the prompt or output.

    With `window_size`, only that many of the latest ids count.
    """

    def __call__(self, logits: Any, custom_param_list: list[dict[str, Any]]) -> Any:
        for row, params in zip(logits, custom_param_list, strict=True):
            lead = _integer(params, "ngram_size", 1) - 1
            ids = [*params["__req__"].origin_input_ids, *params["__req__"].output_ids]
            if "window_size" in params:
                ids = ids[-_integer(params, "window_size", 1) :]
            tail = ids[len(ids) - lead :]
            if banned := {ids[at] for at in range(lead, len(ids)) if ids[at - lead : at] == tail}:
                row[list(banned)] = -math.inf
        return logits


def _integer(params: dict[str, Any], name: str, least: int, most: float = math.inf) -> int:
    value = params.get(name)
    if type(value) is not int or not least <= value <= most:
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"custom_params needs `{name}`, an integer {bounds}")
    return value
