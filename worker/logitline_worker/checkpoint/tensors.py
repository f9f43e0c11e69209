"""A checkpoint's tensors by name, as weights that are read and checked when a back end asks."""

import copy
import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Self

import torch
from torch import Tensor

from logitline_protocol.engine import LoadError
from logitline_worker.graph.weight import Weight

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class Saved(NamedTuple):
    dtype: torch.dtype
    read: Callable[[], Tensor]


class Tensors:
    """`tensors / "model.norm"` is a view in which names follow that prefix.

    Without `saved`, it has no optional tensor and pretends to have all others: enough to see a model's ops.
    """

    # GGUF has a few tensors as ops take them: no matrix transposed or interleaved, and no norm less 1.
    is_gguf = False
    revision: str | None = None  # the commit of a source on the hub

    def __init__(self, source: str = "", saved: Mapping[str, Saved] | None = None) -> None:
        self.source, self._saved, self._prefix = source, saved, ""
        self.taken: dict[str, tuple[int, ...]] = {}
        self._digests: dict[tuple[str, ...], str] = {}

    def __truediv__(self, name: str) -> Self:
        view = copy.copy(self)
        view._prefix += f"{name}."
        return view

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in (self._saved or ())

    def full_name(self, name: str) -> str:
        return self._prefix + name

    @property
    def untaken(self) -> list[str]:
        return [name for name in self._saved or () if name not in self.taken]

    def take(self, name: str, *shape: int, dtypes: tuple[torch.dtype, ...] = FLOATS) -> Weight:
        name = self._prefix + name
        self.taken[name] = shape
        if self._saved is None:
            return Weight(shape, 16, lambda: torch.zeros(shape))
        if (saved := self._saved.get(name)) is None:
            wrapped = next((other for other in self._saved if other.endswith(f".{name}")), None)
            hint = f", only {wrapped}: save the model itself, not its wrapper" if wrapped else ""
            raise LoadError(f"{self.source} has no tensor {name}{hint}")
        bits, is_bfloat16 = 8 * saved.dtype.itemsize, saved.dtype == torch.bfloat16
        return Weight(shape, bits, lambda: _checked(name, saved.read(), shape, dtypes), is_bfloat16)

    def optional(self, name: str, *shape: int) -> Weight | None:
        return self.take(name, *shape) if name in self else None

    def digest(self, names: Iterable[str]) -> str:
        """Covers the names, types and values of these tensors, in this order."""
        if (names := tuple(names)) not in self._digests:
            self._digests[names] = self._digest(names)
        return self._digests[names]

    def _digest(self, names: Iterable[str]) -> str:
        digest = hashlib.sha256()
        for name in names:
            tensor = (self._saved or {})[name].read()
            digest.update(f"{name} {tensor.dtype}".encode())
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()


def _checked(name: str, tensor: Tensor, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> Tensor:
    if tensor.shape != shape or tensor.dtype not in dtypes:
        types = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise LoadError(
            f"{name} is {tensor.dtype} {list(tensor.shape)}; config.json needs {list(shape)} in {types}"
        )
    return check_finite(name, tensor)


def check_finite(name: str, tensor: Tensor) -> Tensor:
    if not all(extreme.isfinite() for extreme in tensor.aminmax()):
        raise LoadError(f"{name} holds NaN or infinity")
    return tensor
