"""A model as it was saved: its architecture, its vocabulary and its tensors."""

import hashlib
from collections.abc import Callable
from typing import Any

import torch

from logitline_protocol.engine import LoadError
from logitline_protocol.files import Files
from logitline_protocol.tokenizer_files import (
    SavedTokenizer,
    Unconvertible,
    end_ids,
    read_tokenizer,
    tokenizer_files,
)
from logitline_worker.model.config import read_architecture
from logitline_worker.model.shards import Tensors, find_tensors

_WEIGHT_TYPES = (torch.bfloat16, torch.float16, torch.float32)


class Checkpoint:
    """The config is checked first, so that an unsupported model downloads no weights."""

    def __init__(
        self,
        name: str,
        report: Callable[[str], None],
        revision: str | None = None,
        tokenizer: str | None = None,
        *,
        predecessor: "Checkpoint | None" = None,
    ) -> None:
        self.name = name
        self._report = report
        files = Files(name, revision)
        config = files.config()
        self.architecture = read_architecture(config)
        self._first: tuple[str, str | None] = predecessor._first if predecessor else (name, files.commit)
        self._tokenizer_is_given: bool = predecessor._tokenizer_is_given if predecessor else bool(tokenizer)
        served = predecessor._tokenizer if predecessor else None
        own = None if served and self._tokenizer_is_given else self._read_tokenizer(files, tokenizer, config)
        if served and own and own.digest != served.digest:
            raise LoadError(
                f"the tokenizer of {name} has another vocabulary than the one being served, "
                "which only a restart can change"
            )
        # The router keeps its tokenizer too.
        self._tokenizer: SavedTokenizer | None = served or own
        self.end_ids = sorted(end_ids(files, config, own or served))
        self._tensors = _usual_names(find_tensors(files, report))
        self._digest = hashlib.sha256()

    def successor(self, name: str) -> "Checkpoint":
        """The checkpoint that a weight update names. The first one's name keeps meaning the same commit."""
        first_name, commit = self._first
        return Checkpoint(name, self._report, commit if name == first_name else None, predecessor=self)

    @property
    def tokenizer_json(self) -> str | None:
        return self._tokenizer.json.decode() if self._tokenizer else None

    @property
    def tokenizer_digest(self) -> str:
        return self._tokenizer.digest if self._tokenizer else ""

    def __contains__(self, tensor: str) -> bool:
        return tensor in self._tensors

    @property
    def digest(self) -> str:
        """Covers the names, types and values of the tensors read so far."""
        return self._digest.hexdigest()

    def take(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self._tensors:
            raise LoadError(f"{self.name} has no tensor {name}{self._near(name)}")
        tensor = self._tensors.pop(name)()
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

    def close(self) -> list[str]:
        """Let go of the files. Returns the names of the tensors that were not taken."""
        unread, self._tensors = list(self._tensors), {}
        return unread

    def _near(self, name: str) -> str:
        wrapped = next((other for other in self._tensors if other.endswith(f".{name}")), None)
        return f", only {wrapped}: save the model itself, not its wrapper" if wrapped else ""

    def _read_tokenizer(
        self, model: Files, given: str | None, config: dict[str, Any]
    ) -> SavedTokenizer | None:
        files = tokenizer_files(model, given)
        try:
            tokenizer = read_tokenizer(files, config)
        except Unconvertible as error:
            if given:
                raise
            self._report(f"ignoring the tokenizer: {error}")
            return None
        if given and tokenizer is None:
            raise files.lacks("has no tokenizer")
        return tokenizer


def _usual_names(tensors: Tensors) -> Tensors:
    """transformers adds or drops the base model's prefix. The same weights then get the same fingerprint."""
    if "norm.weight" in tensors:
        return {name if name.startswith("lm_head.") else f"model.{name}": tensors[name] for name in tensors}
    for prefix, norm in ("model.", "norm.weight"), ("transformer.", "ln_f.weight"):
        if prefix + prefix + norm in tensors:
            return {name.removeprefix(prefix): tensors[name] for name in tensors}
    return tensors
