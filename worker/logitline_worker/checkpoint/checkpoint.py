"""The files of one model, of which the tensors are fetched last."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from logitline_protocol.engine import LoadError
from logitline_protocol.files import Files
from logitline_protocol.tokenizer_files import (
    SavedTokenizer,
    Unconvertible,
    end_ids,
    read_tokenizer,
    tokenizer_files,
)
from logitline_worker.checkpoint.shards import Shards
from logitline_worker.checkpoint.tensors import Tensors


class SavedModel:
    """The config and the weights."""

    def __init__(self, name: str, report: Callable[[str], None], revision: str | None = None) -> None:
        self.name = name
        self._report = report
        self._files = files = Files(name, revision)
        self._gguf = None
        if files.gguf:
            # Imported here because other checkpoints need not wait for the gguf library.
            from logitline_worker.checkpoint.gguf.model import GgufModel

            self._gguf = GgufModel(files, files.gguf, report)
        self.config = self._gguf.config if self._gguf else files.config()

    @property
    def is_quantized(self) -> bool:
        """Whether it is a GGUF file with any quantized tensor."""
        return self._gguf is not None and self._gguf.container.is_quantized

    @contextmanager
    def tensors(self, usual_name: Callable[[str], str]) -> Iterator[Tensors]:
        """All that is read of them must be read within the block."""
        tensors: Tensors
        if self._gguf:
            tensors, check_unchanged = self._gguf.tensors(), self._gguf.container.check_unchanged
        else:
            shards = Shards(self._files, self._report)
            tensors = Tensors(self.name, {usual_name(name): saved for name, saved in shards.tensors.items()})
            check_unchanged = shards.check_unchanged
        tensors.revision = self._files.commit
        yield tensors
        check_unchanged()


class Checkpoint(SavedModel):
    """With the tokenizer."""

    def __init__(
        self,
        name: str,
        report: Callable[[str], None],
        revision: str | None = None,
        tokenizer: str | None = None,
        *,
        predecessor: "Checkpoint | None" = None,
    ) -> None:
        super().__init__(name, report, revision)
        files, config = self._files, self.config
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
