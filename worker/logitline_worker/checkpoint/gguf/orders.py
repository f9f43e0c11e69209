"""Undoes what llama.cpp's converter does to a tensor, so that families and adapters see transformers' own."""

from decimal import Decimal

import torch
from torch import Tensor

from logitline_protocol.engine import LoadError
from logitline_worker.checkpoint.gguf.metadata import Config
from logitline_worker.graph.weight import Weight, joined


def rotary_halves(name: str, weight: Weight, config: Config) -> Weight:
    """In the file, the two dimensions of a head that turn together are neighbours."""
    if ".q_proj." not in name and ".k_proj." not in name:
        return weight
    if config["head_dim"] % 2:
        raise LoadError(f"{name} cannot turn in pairs, since its heads have the size {config['head_dim']}")
    return weight.reordered(lambda rows: _swapped(rows, 0, (-1, config["head_dim"] // 2, 2), 1))


def by_head(name: str, weight: Weight, config: Config) -> Weight:
    """The file has all queries, then all keys and all values."""
    if ".query_key_value." not in name:
        return weight
    return weight.reordered(lambda rows: _swapped(rows, 0, (3, config["num_attention_heads"], -1), 0))


def grouped_value_heads(name: str, weight: Weight, config: Config) -> Weight:
    """In the file, the value heads of Gated DeltaNet take their key heads in turns."""
    _, within, part = name.partition(".linear_attn.")
    if part == "A_log":
        weight = weight.mapped(lambda rates: _logarithms(name, -rates))
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    if not within or keys == values or part == "norm.weight":
        return weight

    def grouped(tensor: Tensor, dimension: int = 0) -> Tensor:
        return _swapped(tensor, dimension, (values // keys, keys, -1), dimension)

    if part == "out_proj.weight":
        return weight.reordered(lambda matrix: grouped(matrix, 1), columns=config["linear_value_head_dim"])
    if part in ("in_proj_qkv.weight", "conv1d.weight"):
        start = 2 * keys * config["linear_key_head_dim"]
        before = weight.reordered(lambda rows: rows[:start])
        return joined([before, weight.reordered(lambda rows: grouped(rows[start:]))])
    return weight.reordered(grouped)


def _swapped(tensor: Tensor, dimension: int, sizes: tuple[int, int, int], first: int) -> Tensor:
    """With one dimension seen as three, of which `first` changes places with the next."""
    return (
        torch.unflatten(tensor, dimension, sizes)
        .transpose(first, first + 1)
        .flatten(dimension, dimension + 2)
    )


def _logarithms(name: str, values: Tensor) -> Tensor:
    """Decimal's, since those of a C library differ in their last bit."""
    if not (values > 0).all():
        raise LoadError(f"{name} has a rate of decay that is not negative")
    return torch.tensor([float(Decimal(value).ln()) for value in values.tolist()])
