"""Low-rank adapters: where a graph takes them, and what they add there."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

Arrangement = Callable[[Tensor], Tensor]  # from a row for each of a layer's outputs, to its rows in a matrix


class Layer(NamedTuple):
    """A linear layer as a trainer knows it, within a matrix that may join several."""

    name: str
    outputs: int
    start: int = 0  # the matrix's first output that it gives
    arranged: Arrangement = Tensor.contiguous


class Site(NamedTuple):
    """A matrix that has layers. Weights that may replace each other have the same sites, in one order."""

    layers: tuple[Layer, ...]
    inputs: int
    outputs: int
    gated: bool


class Delta(NamedTuple):
    """Adds `up @ (scale * (down @ x))` to a site's outputs from `start` on. The tensors are float32."""

    start: int
    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float
