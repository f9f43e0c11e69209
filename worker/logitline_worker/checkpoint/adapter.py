"""A PEFT adapter's files, read whole and fitted to a model's sites."""

import hashlib
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from logitline_protocol.engine import LoadError
from logitline_protocol.files import Files
from logitline_worker.checkpoint.adapter_config import FILE, AdapterConfig, read_config
from logitline_worker.checkpoint.shards import Shards
from logitline_worker.checkpoint.tensors import FLOATS, Saved
from logitline_worker.graph.adapters import Delta, Layer, Site

_FACTOR = re.compile(r"(.+)\.lora_([AB])(\.default)?\.weight")
# The parts of a multimodal model that text never passes through.
_NOT_FOR_TEXT = re.compile(
    r"(^|\.)(visual|vision_\w+|audio_\w+|embed_(vision|audio)|multi_modal_projector|mtp)\."
)


class Base(NamedTuple):
    """The model that an adapter is for."""

    name: str
    sites: Sequence[Site]
    usual_name: Callable[[str], str]  # of a tensor


class _Module(NamedTuple):
    name: str  # in the trainer's model
    factors: dict[str, Saved]  # A and B


def read_deltas(path: str, base: Base, report: Callable[[str], None]) -> list[list[Delta]]:
    """For each site. They are copies, so the files may change afterwards."""
    files = Files(path)
    config = read_config(files)
    if config.is_for_another(base.name):
        raise LoadError(
            f"the adapter {path} is for another model, {config.base_model_name_or_path}, and {base.name} is "
            f"being served: if these are the same, remove base_model_name_or_path from its {FILE}"
        )
    shards = Shards(files, report, ("adapter_model.safetensors", "adapter_model.bin"))
    try:
        modules = _modules(shards.tensors, base)
        _check_coverage(modules, base, config)
        deltas = [
            [
                _delta(modules[name], config, site, each)
                for each in site.layers
                if (name := _key(each.name)) in modules
            ]
            for site in base.sites
        ]
    except LoadError as error:
        shards.check_unchanged()
        raise LoadError(f"the adapter {path} cannot be served: {error}") from None
    shards.check_unchanged()
    return deltas


def digest_of(deltas: Sequence[Sequence[Delta]]) -> str:
    """Covers what decides the bits: not the names, the order or the types in which it was saved."""
    digest = hashlib.sha256()
    for number, own in enumerate(deltas):
        for start, down, up, scale in own:
            digest.update(f"{number} {start} {list(down.shape)} {list(up.shape)} {scale.hex()}".encode())
            for factor in down, up:
                digest.update(factor.contiguous().numpy().data)
    return digest.hexdigest()[:32]


def _key(layer: str) -> str:
    """GPT-2 is saved both with its root and without."""
    return layer.removeprefix("transformer.")


def _modules(tensors: dict[str, Saved], base: Base) -> dict[str, _Module]:
    modules: dict[str, _Module] = {}
    for saved_name, saved in tensors.items():
        name = saved_name.removeprefix("base_model.model.")
        if _NOT_FOR_TEXT.search(name):
            continue
        if re.search(r"(^|\.)(lm_head|embed_\w+|wte|wpe)\.", name):
            raise LoadError(f"it changes the embedding or the head ({name!a:.200}), which is not implemented")
        if ".experts." in name:
            raise LoadError(f"it changes the experts ({name!a:.200}), which is not implemented")
        if (found := _FACTOR.fullmatch(name)) is None:
            raise LoadError(f"it has a tensor that plain LoRA does not, {name!a:.200}")
        key = _key(base.usual_name(f"{found[1]}.weight").removesuffix(".weight"))
        module = modules.setdefault(key, _Module(found[1], {}))
        if module.name != found[1] or found[2] in module.factors:
            raise LoadError(f"it has {name!a:.200} under two names")
        module.factors[found[2]] = saved
    if not modules:
        raise LoadError("it has no tensor for any layer of a text model")
    return modules


def _check_coverage(modules: dict[str, _Module], base: Base, config: AdapterConfig) -> None:
    layers = {_key(layer.name) for site in base.sites for layer in site.layers}
    if extra := sorted(modules.keys() - layers):
        raise LoadError(f"it is for another model: this one has no linear layer {extra[0]!a:.200}")
    for target in config.in_every_layer:
        covered = {layer for layer in layers if layer.endswith(f".{target}")}
        if (lacking := covered - modules.keys()) and lacking != covered:
            raise LoadError(
                f"it is for another model, or incomplete: it lacks {min(lacking)}, "
                "which its target_modules cover"
            )


def _delta(module: _Module, config: AdapterConfig, site: Site, layer: Layer) -> Delta:
    rank, scale = config.rank(module.name), torch.tensor(config.scale(module.name), dtype=torch.float32)
    down, up = _factor(module, "A"), _factor(module, "B")
    if (down.shape[1], len(up)) != (site.inputs, layer.outputs):
        raise LoadError(
            f"it is for another model: its {module.name} has {down.shape[1]} inputs and {len(up)} outputs, "
            f"and this model's has {site.inputs} and {layer.outputs}"
        )
    if (len(down), up.shape[1]) != (rank, rank):
        raise LoadError(
            f"{FILE} gives {module.name} the rank {rank}, "
            f"but its tensors are {list(down.shape)} and {list(up.shape)}"
        )
    if not scale.isfinite():
        raise LoadError(f"{FILE} gives {module.name} a lora_alpha that is not finite")
    return Delta(layer.start, down, layer.arranged(up), scale.item())


def _factor(module: _Module, letter: str) -> Tensor:
    name = f"{module.name}.lora_{letter}.weight"
    if letter not in module.factors:
        raise LoadError(f"it lacks {name}")
    tensor = module.factors[letter].read()
    if tensor.dtype not in FLOATS or tensor.dim() != 2:
        raise LoadError(
            f"{name} is {tensor.dtype} {list(tensor.shape)}, not a matrix in float32, bfloat16 or float16"
        )
    tensor = tensor.to(torch.float32, copy=True)
    if not tensor.isfinite().all():
        raise LoadError(f"{name} holds NaN or infinity")
    return tensor
