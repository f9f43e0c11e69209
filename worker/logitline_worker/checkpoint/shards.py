"""The files that hold a checkpoint's tensors."""

import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open

from logitline_protocol.engine import LoadError
from logitline_protocol.files import Files, one_line
from logitline_worker.checkpoint.tensors import Saved

_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class Shards:
    def __init__(self, files: Files, report: Callable[[str], None]) -> None:
        paths, reader = _find(files, report, ("model.safetensors", "pytorch_model.bin"))
        self._statuses = {path: _status(path) for path in paths}
        self.tensors = {name: saved for path in paths for name, saved in reader(path).items()}

    def check_unchanged(self) -> None:
        check_unchanged(self._statuses)


def read_whole(
    files: Files, report: Callable[[str], None], names: tuple[str, str]
) -> dict[str, torch.Tensor]:
    """Copies of many small tensors, from the file of safetensors or else the pickled one of these names."""
    paths, reader = _find(files, report, names)
    tensors: dict[str, torch.Tensor] = {}
    for path in paths:
        status = _status(path)
        if reader is _safetensors:
            with _opened(path) as shard:
                tensors |= {name: shard.get_tensor(name).clone() for name in shard.keys()}  # noqa: SIM118 (no dict)
        else:
            tensors |= {name: saved.read() for name, saved in reader(path).items()}
        check_unchanged({path: status})
    return tensors


def check_unchanged(statuses: Mapping[Path, os.stat_result]) -> None:
    """A trainer may rewrite a file at any point of a load, which then mixes two versions."""
    for path, status in statuses.items():
        if _stamp(_status(path)) != _stamp(status):
            raise LoadError(f"{path} was rewritten while it was read")


def _find(
    files: Files, report: Callable[[str], None], names: tuple[str, str]
) -> tuple[list[Path], Callable[[Path], dict[str, Saved]]]:
    # As in transformers, safetensors win, and a single file wins over shards that an earlier save left.
    for single, reader in zip(names, (_safetensors, _pickled), strict=True):
        if path := files.find(single, report):
            return [path], reader
        if index := files.json(f"{single}.index.json", _Index):
            paths = []
            for name in sorted(set(index.weight_map.values())):
                if (path := files.find(name, report)) is None:
                    raise files.lacks(f"lacks a shard that {single}.index.json lists ({name[:200]!r})")
                paths.append(path)
            return paths, reader
    raise files.lacks(f"has no {names[0]} or {names[1]}, whole or in shards")


def _status(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except OSError as error:
        raise LoadError(f"{path} cannot be read: {error.strerror}") from None


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _safetensors(path: Path) -> dict[str, Saved]:
    def reader(name: str) -> Callable[[], torch.Tensor]:
        def read() -> torch.Tensor:
            # Opened anew each time, so that the file's pages do not stay mapped beside the packed copy.
            with _opened(path) as shard:
                tensor: torch.Tensor = shard.get_tensor(name)
            return tensor

        return read

    with _opened(path) as shard:
        types = {name: shard.get_slice(name).get_dtype() for name in shard.keys()}  # noqa: SIM118 (no dict)
    return {name: Saved(_FLOATS.get(kind, torch.uint8), reader(name)) for name, kind in types.items()}


def _pickled(path: Path) -> dict[str, Saved]:
    def reader(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        # A copy, since the file may be overwritten while its weights are served.
        return lambda: tensor.detach().clone(memory_format=torch.contiguous_format)

    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {
            str(name): Saved(tensor.dtype, reader(tensor))
            for name, tensor in state.items()
            if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and not tensor.is_meta
        }
    except Exception as error:
        # Unpickling raises what it likes, and torch's advice is to run the file's code.
        raise LoadError(
            f"{path} is damaged, or holds more than plain tensors ({type(error).__name__}): "
            "save the model as safetensors"
        ) from None


@contextmanager
def _opened(shard: Path) -> Iterator[Any]:
    """A trainer may rewrite or delete a file at any point of a load."""
    try:
        with safe_open(shard, "pt") as opened:
            yield opened
    except (SafetensorError, OSError) as error:
        raise LoadError(f"{shard} cannot be read: {one_line(error)}") from None
