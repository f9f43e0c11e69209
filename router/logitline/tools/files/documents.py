"""JSON Lines and JSON arrays. Arrow would give each field one type, where a row has to keep its own text."""

import json
import re
from collections.abc import Iterator
from itertools import chain, count
from typing import TextIO

from logitline.errors import StartupError

_CHUNK = 2**16
_LONGEST_ELEMENT = 2**26  # a broken element looks like an unfinished one, and must not draw in the whole file
_LINE_BREAK = re.compile(r"\n[ \t]*")


def read(file: TextIO, name: str) -> Iterator[tuple[int, str]]:
    """Each row's number, and its text on one line."""
    for number in count(1):
        first = file.readline(_CHUNK)  # an array may be all on one line
        if "\0" in first:
            raise StartupError(
                f"{name} is not UTF-8 text: give --format if it is a table, unpack it, "
                "or save it as UTF-8 and not UTF-16"
            )
        start = first.removeprefix("\ufeff").lstrip()
        if start.startswith("["):
            yield from _Array(file, name, start[1:]).elements()
        elif start or not first.endswith("\n"):
            yield from _lines(file, first if first.endswith("\n") else first + file.readline(), number)
        else:
            continue
        return


def _lines(file: TextIO, first: str, first_number: int) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(chain([first], file), first_number):
        # Files that were joined with cat have a byte-order mark wherever one of them began.
        if stripped := line.removeprefix("\ufeff").strip():
            yield number, stripped


class _Array:
    def __init__(self, file: TextIO, name: str, start: str) -> None:
        self._file = file
        self._name = name
        self._text = start
        self._decoder = json.JSONDecoder(parse_int=str, strict=False)  # it only has to find the end

    def elements(self) -> Iterator[tuple[int, str]]:
        number = 0
        while self._peek() != "]":
            if number:
                if self._peek() != ",":
                    raise self._broken(number, "neither a comma nor the closing bracket follows it")
                self._text = self._text[1:]
            number += 1
            yield number, _LINE_BREAK.sub("", self._element(number))
        self._text = self._text[1:]
        if self._peek():
            raise self._broken(number, "more follows the closing bracket")

    def _element(self, number: int) -> str:
        self._peek()
        while True:
            try:
                end = self._decoder.raw_decode(self._text)[1]
            except json.JSONDecodeError as error:
                if len(self._text) > _LONGEST_ELEMENT or not self._read_more():
                    raise self._broken(number, error.msg) from None
            except RecursionError:
                raise self._broken(number, "its nesting is too deep") from None
            else:
                if end < len(self._text) or not self._read_more():
                    element, self._text = self._text[:end], self._text[end:]
                    return element

    def _peek(self) -> str:
        """The next character that is not white space, or nothing at the end of the file."""
        while not (text := self._text.lstrip()) and self._read_more():
            self._text = self._text.lstrip()
        self._text = text
        return text[:1]

    def _read_more(self) -> bool:
        more = self._file.read(max(_CHUNK, len(self._text)))
        self._text += more
        return bool(more)

    def _broken(self, number: int, cause: str) -> StartupError:
        return StartupError(f"{self._name} is a JSON array that breaks at row {number}: {cause}")
