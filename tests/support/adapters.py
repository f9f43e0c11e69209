"""Random PEFT adapters for any checkpoint, written without PEFT so that it is quick."""

import json
import re
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from logitline_worker.backends.passes import split
from logitline_worker.checkpoint.checkpoint import Checkpoint
from logitline_worker.models.registry import build, read_family


def linear_layers(model):
    """The outputs and inputs of each. An expert has three."""
    checkpoint = Checkpoint(str(model), print)
    decoder = read_family(checkpoint.config)
    with checkpoint.tensors(decoder.tensor_name) as weights:
        sites = split(build(decoder, weights), frees_windows=True).sites
    layers = {layer.name: (layer.outputs, site.inputs) for site in sites for layer in site.layers}
    return {name: shape for name, shape in layers.items() if not re.search(r"experts\.\d+\.gate_up", name)}


def write_adapter(folder, model, *, seed=0, rank=4, dtype=torch.float32, only="", strength=0.3, **options):
    """On the layers in whose names `only` is found. `options` go into adapter_config.json."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    layers = {name: shape for name, shape in linear_layers(model).items() if re.search(only, name)}
    for name, (outputs, inputs) in layers.items():
        down = torch.randn(rank, inputs, generator=generator) / inputs**0.5
        up = torch.randn(outputs, rank, generator=generator) * strength / rank**0.5
        for letter, factor in ("A", down), ("B", up):
            tensors[f"base_model.model.{name}.lora_{letter}.weight"] = factor.to(dtype)
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": rank}
    config |= {"target_modules": list(layers), "base_model_name_or_path": str(model)}
    (folder / "adapter_config.json").write_text(json.dumps(config | options))
    return folder


def attach(worker, folder):
    """Returns the digest by which requests name it."""
    adapter = worker.read_adapter(str(folder))
    worker.attach(adapter)
    return adapter.digest


def train_at_random(model, dtype=torch.float32, strength=0.2):
    """A PEFT model in float64 whose factors have values of `dtype`, and which saves them as that."""
    generator = torch.Generator().manual_seed(0)
    for name, factor in model.named_parameters():
        if "lora_" in name:
            values = torch.randn(factor.shape, generator=generator) / factor.shape[1] ** 0.5
            factor.data = (values * (strength if "lora_B" in name else 1)).to(dtype).double()
    state = {name: each.to(dtype) for name, each in model.state_dict().items() if "lora_" in name}
    model.save_pretrained = partial(model.save_pretrained, state_dict=state, save_embedding_layers=False)
    return model.eval()
