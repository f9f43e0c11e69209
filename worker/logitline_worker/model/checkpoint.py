"""The files of a model, from a folder or the Hugging Face hub."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from logitline_protocol.engine import LoadError
from logitline_worker.model.config import read_architecture

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_WEIGHT_TYPES = (torch.bfloat16, torch.float16, torch.float32)


class Checkpoint:
    """The config is checked first, so that an unsupported model downloads no weights."""

    def __init__(self, name: str, report: Callable[[str], None]) -> None:
        self.name = name
        self._report = report
        config = self._json("config.json")
        if config is None:
            raise LoadError(f"{name} has no config.json")
        self.architecture = read_architecture(config)
        ends = [source.get("eos_token_id") for source in (config, self._json("generation_config.json") or {})]
        lists = (end if isinstance(end, list) else [end] for end in ends if end is not None)
        self.end_ids: list[int] = sorted({end for ids in lists for end in ids})
        self.tokenizer_file = self._file("tokenizer.json")
        self._shards = self._find_tensors()
        self._digest = hashlib.sha256()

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
        with safe_open(self._shards.pop(name), "pt") as shard:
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
        if shards == [None] and (index := self._json(_INDEX)):
            shards = [
                self._file(name, announce=True) for name in sorted(set(index.get("weight_map", {}).values()))
            ]
        tensors = {}
        for path in shards:
            if path is None:
                raise LoadError(f"{self.name} has no {_WEIGHTS}, or lacks a shard that {_INDEX} lists")
            try:
                with safe_open(path, "pt") as shard:
                    tensors |= dict.fromkeys(shard.keys(), path)
            except (SafetensorError, OSError) as error:
                raise LoadError(f"{path} cannot be read: {error}") from None
        return tensors

    def _json(self, name: str) -> dict[str, Any] | None:
        if (path := self._file(name)) is None:
            return None
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError, OSError) as error:
            raise LoadError(f"{path} is not a JSON object: {error}") from None

    def _file(self, name: str, announce: bool = False) -> Path | None:
        if Path(self.name).is_dir():
            path = Path(self.name, name)
            return path if path.is_file() else None
        # Imported here because a model in a folder does not need to wait for it.
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import RemoteEntryNotFoundError

        try:
            if announce and try_to_load_from_cache(self.name, name) is None:
                self._report(f"downloading {name} of {self.name}")
            return Path(hf_hub_download(self.name, name))
        except RemoteEntryNotFoundError:
            return None
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            if name != "config.json" and self._known_absent(name):
                return None
            cause = str(error).strip().partition("\n")[0]
            raise LoadError(
                f"{self.name} is not a folder, and its {name} cannot be downloaded: {cause}"
            ) from None

    def _known_absent(self, name: str) -> bool:
        """Offline, the hub's cache remembers which files a model does not have."""
        from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache

        return try_to_load_from_cache(self.name, name) is _CACHED_NO_EXIST
