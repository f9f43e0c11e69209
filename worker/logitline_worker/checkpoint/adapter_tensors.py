"""An adapter's tensors as pairs of factors, under the names that a graph gives its layers."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from logitline_protocol.engine import LoadError
from logitline_worker.checkpoint.tensors import FLOATS

# PEFT wraps a module once for each of its parameters that it adapts, hence the `base_layer`.
_FACTOR = re.compile(r"(?P<module>.+?)(\.base_layer)?\.lora_[AB](\.default)?\.weight")
# The parts of a multimodal model that text never passes through.
_NOT_FOR_TEXT = re.compile(
    r"(^|\.)(visual|vision_\w+|audio_\w+|embed_(vision|audio)|multi_modal_projector|mtp)\."
)
_MIXTRALS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}

Shapes = Mapping[str, tuple[int, int]]  # the outputs and inputs of a model's layers, by their keys


class Factors(NamedTuple):
    module: str  # its name in the trainer's model
    down: Tensor  # PEFT's A
    up: Tensor  # and B


def layer_key(name: str) -> str:
    """One spelling for each layer. GPT-2 is saved both with its root and without."""
    parent, _, own = name.removeprefix("transformer.").rpartition(".")
    return f"{parent}.{_MIXTRALS.get(own, own)}"


def read_factors(
    tensors: Mapping[str, Tensor], usual_name: Callable[[str], str], shapes: Shapes
) -> dict[str, Factors]:
    found: dict[str, Factors] = {}
    for pair in _pairs(tensors):
        usual = layer_key(usual_name(f"{pair.module}.weight").removesuffix(".weight"))
        for key, factors in (
            _by_expert(usual, pair, shapes) if usual.endswith(".experts") else [(usual, pair)]
        ):
            if found.setdefault(key, factors) is not factors:
                raise LoadError(f"it has {key!a:.200} under two names")
    if not found:
        raise LoadError("it has no tensor for any layer of a text model")
    return found


def _pairs(tensors: Mapping[str, Tensor]) -> Iterator[Factors]:
    for saved in tensors:
        name = saved.removeprefix("base_model.model.")
        if _NOT_FOR_TEXT.search(name):
            continue
        if re.search(r"(^|\.)(lm_head|embed_\w+|wte|wpe)\.", name):
            raise LoadError(f"it changes the embedding or the head ({name!a:.200}), which is not implemented")
        if (parts := _FACTOR.fullmatch(name)) is None:
            raise LoadError(f"it has a tensor that plain LoRA does not, {name!a:.200}")
        down, up = (re.sub(r"\.lora_[AB]\.", f".lora_{letter}.", saved) for letter in "AB")
        if lacking := [each for each in (down, up) if each not in tensors]:
            raise LoadError(f"it lacks {lacking[0]!a:.200}")
        if saved == down:
            yield Factors(parts["module"], _matrix(down, tensors[down]), _matrix(up, tensors[up]))


def _matrix(name: str, tensor: Tensor) -> Tensor:
    if tensor.dtype not in FLOATS or tensor.dim() != 2:
        raise LoadError(
            f"{name!a:.200} is {tensor.dtype} {list(tensor.shape)}, "
            "not a matrix in float32, bfloat16 or float16"
        )
    if not tensor.isfinite().all():
        raise LoadError(f"{name!a:.200} holds NaN or infinity")
    return tensor.float()


def _by_expert(key: str, stacked: Factors, shapes: Shapes) -> Iterator[tuple[str, Factors]]:
    """One pair serves all of a layer's experts. Only its shape says which of their two matrices it is for."""
    count = 0
    while f"{key}.{count}.down_proj" in shapes:
        count += 1
    module, down, up = stacked
    if not count or not len(down) or not up.shape[1] or len(down) % count or up.shape[1] % count:
        raise LoadError(f"it is for another model: its {module!a:.200} does not fit {count} experts")
    own = "gate_up_proj" if shapes[f"{key}.0.gate_up_proj"] == (len(up), down.shape[1]) else "down_proj"
    downs, ups = torch.unflatten(down, 0, (count, -1)), torch.unflatten(up, 1, (-1, count))
    for expert in range(count):
        yield f"{key}.{expert}.{own}", Factors(f"{module}.{own}", downs[expert], ups[:, :, expert])
