"""The tensors in a GGUF file and its other parts, under the file's own names."""

import hashlib
import math
from collections.abc import Iterable, Sequence

import gguf
import numpy as np
import torch
from torch import Tensor

from logitline_protocol.engine import LoadError
from logitline_protocol.gguf.header import Entry, Header
from logitline_worker.checkpoint.shards import check_unchanged
from logitline_worker.checkpoint.tensors import check_finite
from logitline_worker.graph.quantized import KINDS, Quantized
from logitline_worker.graph.weight import LARGEST_MXFP4_SCALE, Weight

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_TYPE_NAMES = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
_HASHED_TOGETHER = 1 << 22  # bytes


class Container:
    def __init__(self, headers: Sequence[Header]) -> None:
        """Refuses a type that is not implemented, and a file that lacks any of its bytes."""
        self.header = first = headers[0]
        self._statuses = {header.path: header.status for header in headers}
        self.entries = {name: entry for header in headers for name, entry in header.tensors.items()}
        if (count := first.get("split.count", int, 1) or 1) != len(headers):
            raise LoadError(f"{first.path} is one of {count} parts, whose names must end in -N-of-M.gguf")
        for number, header in enumerate(headers):
            if header.get("split.no", int, 0) != number:
                raise LoadError(f"{header.path} is not the part of the model that its name says")
            _check_places(header)
        if len(self.entries) != sum(len(header.tensors) for header in headers):
            raise LoadError(f"the parts of {first.path} have a tensor twice")

    @property
    def is_quantized(self) -> bool:
        return any(_TYPE_NAMES[entry.type] in KINDS for entry in self.entries.values())

    def weight(self, name: str, shape: tuple[int, ...], first_row: int = 0) -> Weight:
        """`shape` is that of the tensor, or of some of its rows."""
        entry = self.entries[name]
        kind, size = _TYPE_NAMES[entry.type], _bytes(entry, math.prod(shape))
        start = entry.start + _bytes(entry, first_row * math.prod(shape[1:]))

        def floats() -> Tensor:
            return check_finite(name, _read(entry, start, size).view(_FLOATS[kind]).view(shape))

        def blocks() -> Quantized:
            data = _read(entry, start, size)
            if not _has_finite_scales(data, kind):
                raise LoadError(f"{name} has a scale that is NaN or infinity")
            return Quantized(kind, data.view(*shape[:-1], -1))

        bits = 8 * size / math.prod(shape)
        if kind in _FLOATS:
            return Weight(shape, bits, floats, is_bfloat16=kind == "BF16")
        return Weight(shape, bits, blocks, is_quantized=True, kind=kind)

    def digest(self, names: Iterable[str]) -> str:
        digest = hashlib.sha256()
        for name in names:
            entry = self.entries[name]
            digest.update(f"{name} {_TYPE_NAMES[entry.type]} {list(entry.shape)}".encode())
            end = _end(entry)
            for start in range(entry.start, end, _HASHED_TOGETHER):
                digest.update(_read(entry, start, min(_HASHED_TOGETHER, end - start)).numpy().data)
        return digest.hexdigest()

    def check_unchanged(self) -> None:
        check_unchanged(self._statuses)


def _check_places(header: Header) -> None:
    end = 0
    for name, entry in sorted(header.tensors.items(), key=lambda item: item[1].start):
        if (kind := _TYPE_NAMES.get(entry.type, f"number {entry.type}")) not in (*_FLOATS, *KINDS):
            raise LoadError(
                f"{header.path} has {name} in the type {kind}, which is not implemented; "
                f"these are: {', '.join((*_FLOATS, *KINDS))}"
            )
        if entry.start < end or 0 in entry.shape or (kind in KINDS and entry.shape[-1] % KINDS[kind].inputs):
            raise LoadError(f"{header.path} is damaged: {name} cannot have its place and shape")
        if (end := _end(entry)) > header.status.st_size:
            raise LoadError(
                f"{header.path} is cut off: it has {header.status.st_size} bytes, and lacks {name}"
            )


def _bytes(entry: Entry, values: int) -> int:
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(entry.type)]
    return values // block * size


def _end(entry: Entry) -> int:
    return entry.start + _bytes(entry, math.prod(entry.shape))


def _read(entry: Entry, start: int, size: int) -> Tensor:
    """Not mapped, so that no pages stay beside the back end's copy, and the file may be rewritten."""
    try:
        data = np.fromfile(entry.path, np.uint8, size, offset=start)
    except OSError as error:
        raise LoadError(f"{entry.path} cannot be read: {error.strerror}") from None
    if len(data) < size:
        raise LoadError(f"{entry.path} was cut off while it was read")
    return torch.from_numpy(data)


def _has_finite_scales(data: Tensor, kind: str) -> bool:
    scheme, blocks = KINDS[kind].scheme, data.numpy().reshape(-1, KINDS[kind].size)
    if scheme.factor == "exponent":
        return bool(blocks[:, 0].max() <= LARGEST_MXFP4_SCALE)
    halves = blocks.view(np.float16)
    return bool(np.isfinite(halves[:, -1] if kind == "Q6_K" else halves[:, : 1 + scheme.has_offsets]).all())
