"""One line of the input, and the line of output that it becomes. No I/O."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec import Struct

_FORMS = "a row needs `text`, `prompt` with `continuation`, or `messages`"


class BadRow(Exception):
    """This row cannot be scored, now or on another try."""


class Text(Struct):
    text: str


class Continuation(Struct):
    prompt: str
    continuation: str


class Chat(Struct):
    messages: list[dict[str, Any]]


Task = Text | Continuation | Chat


class Scored(Struct, omit_defaults=True):
    start: int  # the position of the first scored token in the whole sequence
    token_ids: list[int]
    tokens: list[str]
    token_logprobs: list[float]
    sum: float
    perplexity: float | None
    top_ids: list[list[int]] | None = None
    top_logprobs: list[list[float]] | None = None


class Failed(Struct):
    error: str


def perplexity(logprobs: list[float]) -> float | None:
    """None where it is past the range of a float."""
    try:
        return math.exp(-math.fsum(logprobs) / len(logprobs))
    except OverflowError:
        return None


class Row:
    """A row's own text is copied and never written anew, so every field stays as it was, to the digit."""

    def __init__(self, number: int, line: str, field: str) -> None:
        self.number = number
        data = line.encode(errors="surrogateescape")
        self.size = len(data) + 1
        self._document: dict[str, Any] = {}
        self._unusable = ""
        key = msgspec.json.encode(field)
        try:
            self._document = _read_object(line, field)
        except BadRow as error:
            self._unusable = str(error)
            quoted = msgspec.json.encode(data.decode(errors="replace"))
            self.opening = b'{%b:{"row":%b,' % (key, quoted)
        else:
            self.opening = b"%b%b%b:{" % (data[:-1], b"," if self._document else b"", key)

    def task(self) -> Task:
        if self._unusable:
            raise BadRow(self._unusable)
        given = {key for key, value in self._document.items() if value is not None}
        forms: list[type[Task]] = [Text, Continuation, Chat]
        fitting = [form for form in forms if given.issuperset(form.__struct_fields__)]
        if len(fitting) != 1:
            raise BadRow(f"{_FORMS}, and only one of them" if fitting else _FORMS)
        try:
            task: Task = msgspec.convert(self._document, fitting[0])
            msgspec.json.encode(task)
        except msgspec.ValidationError as error:
            raise BadRow(str(error)) from None
        except UnicodeEncodeError:
            raise BadRow("the text has half of a surrogate pair") from None
        return task

    def output(self, result: Scored | Failed) -> bytes:
        return self.opening + msgspec.json.encode(result)[1:] + b"}\n"


def read_rows(lines: Iterable[str], field: str) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        # Files that were joined with cat have a byte-order mark wherever one of them began.
        if stripped := line.removeprefix("\ufeff").strip():
            yield Row(number, stripped, field)


def _read_object(line: str, field: str) -> dict[str, Any]:
    try:
        line.encode()
        # Not msgspec: Python and pandas write NaN into fields that we only have to keep.
        document = json.loads(line)
    except UnicodeEncodeError:
        raise BadRow("the line is not UTF-8: save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise BadRow(f"the line is not JSON: {error.msg} (column {error.colno})") from None
    except (ValueError, RecursionError):
        raise BadRow("the line has too long a number or too deep a nesting") from None
    if not isinstance(document, dict):
        raise BadRow(
            f"the line is not a JSON object: each row must be one, on a line of its own, and {_FORMS}"
        )
    if field in document:
        raise BadRow(f"the row already has `{field}`: choose another name for the result with --field")
    return document
