"""The start of a GGUF file: its metadata, and where its tensors are.

The gguf library's reader makes arrays for every string, which for Qwen's vocabulary takes many seconds and
500 MB. That of transformers imports torch.
"""

import os
import struct
from dataclasses import dataclass
from pathlib import Path
from types import EllipsisType
from typing import Any, BinaryIO, NamedTuple

import msgspec

from logitline_protocol.engine import LoadError

_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # by the number of their type
_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_MOST_DIMENSIONS = 4


class Entry(NamedTuple):
    """A tensor."""

    path: Path
    start: int
    shape: tuple[int, ...]  # with the inputs last
    type: int


@dataclass(frozen=True)
class Header:
    path: Path
    status: os.stat_result  # from before it was read
    metadata: dict[str, Any]
    tensors: dict[str, Entry]

    def get(self, key: str, shape: Any, default: Any = ...) -> Any:
        """A value of the metadata, as that type. Without a default, it must be there."""
        if key not in self.metadata:
            if isinstance(default, EllipsisType):
                raise LoadError(f"{self.path} lacks {key}")
            return default
        try:
            return msgspec.convert(self.metadata[key], shape)
        except msgspec.ValidationError as error:
            raise LoadError(f"{self.path} has a {key} that cannot be used: {error}") from None

    @property
    def architecture(self) -> str:
        return str(self.get("general.architecture", str))


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            return _Reader(path, file).header()
    except OSError as error:
        raise LoadError(f"{path} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise LoadError(f"{path} is damaged: {error}") from None


class _Reader:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file, self._status = path, file, os.fstat(file.fileno())
        self._left = self._status.st_size

    def header(self) -> Header:
        if self._left < 4 or self._bytes(4) != b"GGUF":
            raise LoadError(f"{self._path} is neither a folder nor a GGUF file")
        if (version := self._number("I")) not in (2, 3):
            raise LoadError(f"{self._path} is not in version 2 or 3 of GGUF, little-endian, but in {version}")
        tensors, keys = self._numbers("Q", 2)
        pairs = [(self._key(), self._value(self._number("I"))) for _ in range(keys)]
        rows = [(self._key(), self._shape(), self._number("I"), self._number("Q")) for _ in range(tensors)]
        metadata = dict(pairs)
        if not isinstance(alignment := metadata.get("general.alignment", 32), int) or alignment <= 0:
            raise ValueError("its general.alignment is not a count")
        data = self._file.tell() + -self._file.tell() % alignment
        entries = {name: Entry(self._path, data + start, shape, kind) for name, shape, kind, start in rows}
        if (len(metadata), len(entries)) != (keys, tensors):
            raise ValueError("it has a key or a tensor twice")
        return Header(self._path, self._status, metadata, entries)

    def _bytes(self, count: int) -> bytes:
        self._left -= count
        if self._left < 0 or len(found := self._file.read(count)) < count:
            raise LoadError(f"{self._path} is cut off or damaged: it ends within its header")
        return found

    def _numbers(self, code: str, count: int) -> list[Any]:
        found = self._bytes(count * struct.calcsize(code))
        return list(struct.unpack(f"<{count}{code}", found))

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _string(self) -> str:
        return self._bytes(int.from_bytes(self._bytes(8), "little")).decode(errors="replace")

    def _key(self) -> str:
        """Errors quote it, and zeros where a download has a hole would read as keys without end."""
        if not 0 < len(key := self._string()) < 1000 or not key.isprintable():
            raise ValueError("a key or a tensor has no readable name")
        return key

    def _shape(self) -> tuple[int, ...]:
        if not 0 < (count := self._number("I")) <= _MOST_DIMENSIONS:
            raise ValueError(f"a tensor has {count} dimensions")
        return tuple(reversed(self._numbers("Q", count)))

    def _value(self, kind: int) -> Any:
        if kind != _ARRAY:
            [value] = self._values(kind, 1)
            return _as_written(value) if kind == _FLOAT32 else value
        return self._values(self._number("I"), self._number("Q"))

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        if kind not in _NUMBERS:
            raise ValueError(f"its metadata has a value of the unknown type {kind}")
        return self._numbers(_NUMBERS[kind], count)


def _as_written(value: float) -> float:
    """The shortest decimal that gives this float32, so that 1e-5 is what it was in config.json."""
    candidates = (float(f"{value:.{digits}g}") for digits in (6, 7, 8))
    return next((near for near in candidates if struct.pack("f", near) == struct.pack("f", value)), value)
