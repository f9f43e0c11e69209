"""A PEFT adapter's files, read whole and fitted to a model's sites."""

import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from logitline_protocol.engine import LoadError
from logitline_protocol.files import Files
from logitline_worker.checkpoint.adapter_config import FILE, AdapterConfig, read_config
from logitline_worker.checkpoint.adapter_tensors import Factors, Shapes, layer_key, read_factors
from logitline_worker.checkpoint.shards import read_whole
from logitline_worker.graph.adapters import Delta, Layer, Site


class Base(NamedTuple):
    """The model that an adapter is for."""

    name: str
    sites: Sequence[Site]
    usual_name: Callable[[str], str]  # of a tensor


def read_deltas(path: str, base: Base, report: Callable[[str], None]) -> list[list[Delta]]:
    """For each site. They are copies, so the files may change afterwards."""
    files = Files(path)
    config = read_config(files)
    if config.is_for_another(base.name):
        raise LoadError(
            f"the adapter {path} is for another model, {config.base_model_name_or_path}, and {base.name} is "
            f"being served: if these are the same, remove base_model_name_or_path from its {FILE}"
        )
    tensors = read_whole(files, report, ("adapter_model.safetensors", "adapter_model.bin"))
    shapes = {
        layer_key(each.name): (each.outputs, site.inputs) for site in base.sites for each in site.layers
    }
    try:
        found = read_factors(tensors, base.usual_name, shapes)
        _check_fit(found, shapes, config)
        return [
            [_delta(own, config, each) for each in site.layers if (own := found.get(layer_key(each.name)))]
            for site in base.sites
        ]
    except LoadError as error:
        raise LoadError(f"the adapter {path} cannot be served: {error}") from None


def digest_of(deltas: Sequence[Sequence[Delta]]) -> str:
    """Covers what decides the bits: not the names, the order or the types in which it was saved."""
    digest = hashlib.sha256()
    for number, own in enumerate(deltas):
        for start, down, up, scale in own:
            digest.update(f"{number} {start} {list(down.shape)} {list(up.shape)} {scale.hex()}".encode())
            for factor in down, up:
                digest.update(factor.contiguous().numpy().data)
    return digest.hexdigest()[:32]


def _check_fit(found: dict[str, Factors], shapes: Shapes, config: AdapterConfig) -> None:
    for key, (module, down, up) in found.items():
        if key not in shapes:
            raise LoadError(f"it is for another model: this one has no linear layer {key!a:.200}")
        if (len(up), down.shape[1]) != shapes[key]:
            raise LoadError(
                f"it is for another model: its {module} has {len(up)} outputs and {down.shape[1]} inputs, "
                f"and this model's has {shapes[key][0]} and {shapes[key][1]}"
            )
    # Whether experts count as modules depends on the trainer's version of transformers.
    modules = [key for key in shapes if ".experts." not in key]
    for target in config.in_every_layer:
        covered = {key for key in modules if key.endswith(f".{target}")}
        if (lacking := covered.difference(found)) and lacking != covered:
            raise LoadError(
                f"it is for another model, or incomplete: it lacks {min(lacking)}, "
                "which its target_modules cover"
            )


def _delta(factors: Factors, config: AdapterConfig, layer: Layer) -> Delta:
    module, down, up = factors
    rank, scale = config.rank(module), torch.tensor(config.scale(module), dtype=torch.float32)
    if (len(down), up.shape[1]) != (rank, rank):
        raise LoadError(
            f"{FILE} gives {module} the rank {rank}, "
            f"but its tensors are {list(down.shape)} and {list(up.shape)}"
        )
    if not scale.isfinite():
        raise LoadError(f"{FILE} gives {module} a lora_alpha that is not finite")
    return Delta(layer.start, down, layer.arranged(up), scale.item())
