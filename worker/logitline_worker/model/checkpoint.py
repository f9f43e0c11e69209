"""The files of a model, from a folder or the Hugging Face hub."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import torch
from safetensors import SafetensorError, safe_open

from logitline_protocol.engine import LoadError
from logitline_worker.model.config import read_architecture

_CONFIG, _WEIGHTS, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_WEIGHT_TYPES = (torch.bfloat16, torch.float16, torch.float32)

Shape = TypeVar("Shape")


class _Ends(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class Checkpoint:
    """The config is checked first, so that an unsupported model downloads no weights."""

    def __init__(self, name: str, report: Callable[[str], None]) -> None:
        self.name = name
        self._report = report
        config = self._json(_CONFIG, dict[str, Any])
        if config is None:
            raise LoadError(f"{name} has no {_CONFIG}")
        self.architecture = read_architecture(config)
        sources = (_convert(config, _Ends, _CONFIG), self._json("generation_config.json", _Ends))
        ends = [source.eos_token_id for source in sources if source]
        lists = (end if isinstance(end, list) else [end] for end in ends if end is not None)
        self.end_ids = sorted({end for ids in lists for end in ids})
        self.tokenizer_file = self._file("tokenizer.json")
        self.tokenizer_json = self.tokenizer_file.read_text() if self.tokenizer_file else None
        self.tokenizer_digest = ""
        self._shards = self._find_tensors()
        self._digest = hashlib.sha256()

    def successor(self, name: str) -> "Checkpoint":
        """The checkpoint that a weight update names."""
        return Checkpoint(name, self._report)

    def __contains__(self, tensor: str) -> bool:
        return tensor in self._shards

    @property
    def unread(self) -> list[str]:
        return list(self._shards)

    @property
    def digest(self) -> str:
        """Covers the names, types and values of the tensors read so far."""
        return self._digest.hexdigest()

    def take(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self._shards:
            raise LoadError(f"{self.name} has no tensor {name}")
        # Opened anew each time, so that the file's pages do not stay mapped beside the packed copy.
        with _opened(self._shards.pop(name)) as shard:
            tensor: torch.Tensor = shard.get_tensor(name)
        if tensor.shape != shape or tensor.dtype not in _WEIGHT_TYPES:
            found = f"{tensor.dtype} {list(tensor.shape)}"
            raise LoadError(
                f"{name} is {found}; config.json needs {list(shape)} in bfloat16, float16 or float32"
            )
        if not all(extreme.isfinite() for extreme in tensor.aminmax()):
            raise LoadError(f"{name} holds NaN or infinity")
        self._digest.update(f"{name} {tensor.dtype}".encode())
        self._digest.update(tensor.view(torch.uint8).numpy().data)
        return tensor

    def _find_tensors(self) -> dict[str, Path]:
        # As in transformers, a single file wins over shards that an earlier save left behind.
        shards = [self._file(_WEIGHTS, announce=True)]
        if shards == [None] and (index := self._json(_INDEX, _Index)):
            shards = [self._file(name, announce=True) for name in sorted(set(index.weight_map.values()))]
        tensors: dict[str, Path] = {}
        for path in shards:
            if path is None:
                offline = "" if os.path.isdir(self.name) else ", or the hub cannot be reached"
                raise LoadError(
                    f"{self.name} has no {_WEIGHTS}, or lacks a shard that {_INDEX} lists{offline}"
                )
            with _opened(path) as shard:
                tensors |= dict.fromkeys(shard.keys(), path)
        return tensors

    def _json(self, name: str, shape: type[Shape]) -> Shape | None:
        if (path := self._file(name)) is None:
            return None
        try:
            return _convert(json.loads(path.read_bytes()), shape, name)
        except (ValueError, OSError) as error:
            raise LoadError(f"{path} cannot be read as JSON: {error}") from None

    def _file(self, name: str, announce: bool = False) -> Path | None:
        # Unlike Path's methods, these raise nothing for a name that is too long or a folder that is closed.
        if os.path.isdir(self.name):
            path = Path(self.name, name)
            return path if os.path.isfile(path) else None
        # Imported here because a model in a folder does not need to wait for it.
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        try:
            if announce and try_to_load_from_cache(self.name, name) is None:
                self._report(f"downloading {name} of {self.name}")
            return Path(hf_hub_download(self.name, name))
        except errors.RemoteEntryNotFoundError:
            return None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise LoadError(
                f"{self.name} is neither a folder nor a model on the hub that you have access to"
            ) from None
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            # Offline, a model is what the cache has of it.
            if isinstance(error, errors.LocalEntryNotFoundError) and name != _CONFIG:
                return None
            cause = str(error).strip().partition("\n")[0]
            raise LoadError(
                f"{self.name} is not a folder, and its {name} cannot be downloaded: {cause}"
            ) from None


def _convert(content: object, shape: type[Shape], file: str) -> Shape:
    try:
        return msgspec.convert(content, shape)
    except msgspec.ValidationError as error:
        raise LoadError(f"{file} cannot be used: {error}") from None


@contextmanager
def _opened(shard: Path) -> Iterator[Any]:
    """A trainer may rewrite or delete a file at any point of a load."""
    try:
        with safe_open(shard, "pt") as opened:
            yield opened
    except (SafetensorError, OSError) as error:
        raise LoadError(f"{shard} cannot be read: {error}") from None
