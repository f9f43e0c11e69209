"""Replies whose long lists are made while they are written, so that only a part exists at a time."""

import base64
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, TypeVar, cast

import msgspec

Element = TypeVar("Element")

# Values that are made at a time: a few milliseconds of work, after which other streams have a turn.
PART = 10_000
_HOLE = b"\0"  # JSON never has this byte


class _Batches:
    """A list. Like any iterator, it can be read once."""

    def __init__(self, batches: Iterator[list[Any]]) -> None:
        self._batches = batches

    def whole(self) -> list[Any]:
        return [element for batch in self._batches for element in batch]

    def parts(self) -> Iterator[bytes]:
        separator = b"["
        for batch in self._batches:
            first, *rest = _split(batch)
            # Without its own brackets.
            pieces = [separator + cast(bytes, first)[1:], *rest]
            pieces[-1] = cast(bytes, pieces[-1])[:-1]
            yield from _flattened(pieces)
            separator = b","
        yield b"]"


class _Binary:
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces

    def whole(self) -> bytes:
        return b"".join(self._pieces)

    def parts(self) -> Iterator[bytes]:
        yield b'"'
        rest = b""
        for piece in self._pieces:
            rest += piece
            cut = len(rest) - len(rest) % 3
            yield base64.b64encode(rest[:cut])
            rest = rest[cut:]
        yield base64.b64encode(rest) + b'"'


def listed(count: int, width: int, make: Callable[[range], list[Element]]) -> list[Element]:
    """For a field of a reply: `make(range(count))`, whose elements have about `width` values each."""
    if count * width <= PART:
        return make(range(count))
    return cast(list[Element], _Batches(map(make, _ranges(count, width))))


def binary(count: int, width: int, make: Callable[[range], bytes], header: bytes = b"") -> bytes:
    """The same for bytes, which are written as base64."""
    return cast(bytes, _Binary(chain([header], map(make, _ranges(count, width)))))


def json_parts(reply: object) -> Iterator[bytes]:
    return _flattened(_split(reply))


def to_builtins(reply: object) -> Any:
    return msgspec.to_builtins(reply, enc_hook=lambda deferred: deferred.whole())


def _ranges(count: int, width: int) -> Iterator[range]:
    size = max(PART // max(width, 1), 1)
    return (range(start, min(start + size, count)) for start in range(0, count, size))


def _split(value: object) -> list[bytes | _Batches | _Binary]:
    """JSON text, with what is deferred between its pieces."""
    deferred: list[_Batches | _Binary] = []

    def hole(found: Any) -> msgspec.Raw:
        deferred.append(found)
        return msgspec.Raw(_HOLE)

    text = msgspec.json.encode(value, enc_hook=hole)
    if not deferred:
        return [text]
    first, *rest = text.split(_HOLE)
    return [first, *(piece for pair in zip(deferred, rest, strict=True) for piece in pair)]


def _flattened(pieces: Iterable[bytes | _Batches | _Binary]) -> Iterator[bytes]:
    for piece in pieces:
        if isinstance(piece, bytes):
            yield piece
        else:
            yield from piece.parts()
