"""PEFT's adapter_config.json: plain LoRA is read, and all else is refused by name."""

import math
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct

from logitline_protocol.engine import LoadError
from logitline_protocol.files import Files, converted

FILE = "adapter_config.json"
_Rank = Annotated[int, Meta(gt=0)]
_Setting = TypeVar("_Setting")

# These matter only to training, or only beside an option that is refused.
_HARMLESS = {
    "auto_mapping", "ensure_weight_tying", "eva_config", "fan_in_fan_out", "inference_mode", "layers_pattern",
    "lora_dropout", "megatron_core", "peft_version", "qalora_group_size", "revision", "runtime_config",
}  # fmt: skip
# The values that are implemented. An option that is not listed anywhere must be off.
_ALLOWED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "FEATURE_EXTRACTION"),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
_MERGE = "merge it with merge_and_unload(), and serve the result as a model"
_MEANINGS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "alora_invocation_tokens": "aLoRA",
    "bias": "trained biases",
    "lora_bias": "trained biases",
    "modules_to_save": "whole trained modules",
    "init_lora_weights": "a start that changes the base's weights",
}
# What copies of a model on the hub add to its name. QLoRA trains on them for use on the original.
_QUANTIZED = re.compile(r"(-(unsloth|bnb|[48]bit|gptq|awq|int[48]|fp8|bf16|fp16|hf))+$")


class AdapterConfig(Struct):
    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_modules: list[str] | str | None = None
    target_parameters: list[str] | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    base_model_name_or_path: str | None = None

    def rank(self, module: str) -> int:
        """`module` has the name that the trainer gave it."""
        return _by_pattern(self.rank_pattern, self._target(module), self.r)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        alpha = _by_pattern(self.alpha_pattern, self._target(module), self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    @property
    def in_every_layer(self) -> list[str]:
        """The endings of names that PEFT adapted wherever it found them."""
        narrowed = self.exclude_modules or self.layers_to_transform not in (None, [])
        return self.target_modules if isinstance(self.target_modules, list) and not narrowed else []

    def is_for_another(self, model: str) -> bool:
        """Only names on the hub can tell: a folder may hold anything. Mirrors differ in their owner."""
        trained, served = _hub_name(self.base_model_name_or_path or ""), _hub_name(model)
        return bool(trained and served) and trained.removeprefix("meta-") != served.removeprefix("meta-")

    def _target(self, module: str) -> str:
        """What patterns are held against. A router is adapted as a parameter, and saved as a module."""
        weight = f"{module}.weight"
        return (
            weight
            if any(f".{weight}".endswith(f".{each}") for each in self.target_parameters or ())
            else module
        )


def read_config(files: Files) -> AdapterConfig:
    if (options := files.json(FILE, dict[str, Any])) is None:
        raise files.lacks(f"has no {FILE}")
    # A variant is named before the options that come with it.
    for name in sorted(options, key=lambda name: name != "peft_type"):
        value = options[name]
        known = name in _HARMLESS or name in AdapterConfig.__struct_fields__
        if value and not known and value not in _ALLOWED.get(name, ()):
            meaning = f" ({_MEANINGS[name]})" if name in _MEANINGS else ""
            raise LoadError(
                f"the adapter {files.name} sets {name!a:.100} to {value!a:.100}{meaning}, "
                f"which is not implemented: {_MERGE}"
            )
    return converted(options, AdapterConfig, FILE)


def _by_pattern(patterns: Mapping[str, _Setting] | None, module: str, default: _Setting) -> _Setting:
    for pattern, setting in (patterns or {}).items():
        try:
            if re.match(rf"(.*\.)?({pattern})$", module):
                return setting
        except (re.error, RecursionError, OverflowError) as error:
            raise LoadError(f"{FILE} has a pattern that cannot be used, {pattern!a:.100}: {error}") from None
    return default


def _hub_name(model: str) -> str:
    found = re.fullmatch(r"\w[\w.-]*/([\w.-]+)(@.+)?", model)
    return _QUANTIZED.sub("", found[1].lower()) if found and not os.path.exists(model) else ""
