"""The model in a GGUF file."""

import re
from collections.abc import Callable

from logitline_protocol.engine import LoadError
from logitline_protocol.files import Files
from logitline_protocol.gguf.header import Header, read_header
from logitline_worker.checkpoint.gguf.architectures import ARCHITECTURES
from logitline_worker.checkpoint.gguf.container import Container
from logitline_worker.checkpoint.gguf.metadata import Metadata
from logitline_worker.checkpoint.gguf.tensors import GgufTensors


class GgufModel:
    def __init__(self, files: Files, header: Header, report: Callable[[str], None]) -> None:
        if (kind := header.get("general.type", str, "model")) != "model":
            raise LoadError(f"{files.name} holds no model: its general.type is {kind!a:.100}")
        if (architecture := ARCHITECTURES.get(header.architecture)) is None:
            raise LoadError(
                f"the architecture {header.architecture!a:.100} of {files.name} is not supported; "
                f"in GGUF these are: {', '.join(ARCHITECTURES)}"
            )
        self._name, self._architecture = files.name, architecture
        self.container = Container([header, *map(read_header, files.gguf_parts(report)[1:])])
        metadata = Metadata(self.container)
        self.config = files.config() | architecture.config(metadata)
        metadata.refuse_the_rest()
        beyond = tuple(f"blk.{layer}." for layer in range(metadata.layers, metadata.all_layers))
        self._idle = metadata.tensors_read | {
            name
            for name in self.container.entries
            if name.startswith(beyond) or (architecture.unused and re.search(architecture.unused, name))
        }

    def tensors(self) -> GgufTensors:
        restored, config = self._architecture.restored, self.config
        return GgufTensors(
            self._name, self.container, lambda name, weight: restored(name, weight, config), self._idle
        )
