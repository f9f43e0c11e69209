"""One row of the input, and the line of output that it becomes. No I/O."""

import math
from typing import Any

import msgspec
from msgspec import Struct

from logitline.tools.files.records import BadRow, Record
from logitline.tools.score.forms import Forms, Task


class Span(Struct, omit_defaults=True):
    """Scored tokens that follow each other in the row."""

    start: int
    count: int
    sum: float
    message: int | None = None  # the turn's place in `messages`


class Scored(Struct, omit_defaults=True):
    start: int  # the position of the first scored token in the whole sequence
    token_ids: list[int]
    tokens: list[str]
    token_logprobs: list[float]
    sum: float
    perplexity: float | None
    top_ids: list[list[int]] | None = None
    top_logprobs: list[list[float]] | None = None
    spans: list[Span] | None = None  # of turns, or where tokens between the scored ones are left out


class Failed(Struct):
    error: str


SIDES = ("chosen", "rejected")

Result = Scored | dict[str, Scored] | Failed  # a preference has its two sides


def sides_of(result: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The scored parts of a result that was read back. The only one of a row has no name."""
    return {"": result} if "token_ids" in result else {side: result[side] for side in SIDES if side in result}


def perplexity(logprobs: list[float]) -> float | None:
    """None where it is past the range of a float."""
    return perplexity_of(math.fsum(logprobs), len(logprobs))


def perplexity_of(total: float, count: int) -> float | None:
    try:
        return math.exp(-total / count)
    except (OverflowError, ZeroDivisionError):
        return None


class Row:
    """A row's own text is copied and never written anew, so every field stays as it was, to the digit."""

    def __init__(self, record: Record, field: str, forms: Forms) -> None:
        self.record = record
        self.number = record.number
        self._forms = forms
        self._fields: dict[str, Any] = {}
        self._unusable = ""
        data = record.text.encode(errors="surrogateescape")
        key = msgspec.json.encode(field)
        try:
            document = _read_object(record, field, forms.needs)
        except BadRow as error:
            self._unusable = str(error)
            quoted = msgspec.json.encode(data.decode(errors="replace"))
            self.opening = b'{%b:{"row":%b,' % (key, quoted)
        else:
            self._fields = forms.fields(document)
            self.opening = b"%b%b%b:{" % (data[:-1], b"," if document else b"", key)

    def task(self, with_options: bool = True) -> Task:
        return self._forms.task(self._usable(), with_options)

    def options(self) -> list[str]:
        return self._forms.options(self._usable())

    def form(self) -> type[Task]:
        return self._forms.form(self._usable())

    def other_forms(self) -> list[type[Task]]:
        return self._forms.fitting(self._usable())[1:]

    def output(self, result: Result) -> bytes:
        return self.opening + msgspec.json.encode(result)[1:] + b"}\n"

    def _usable(self) -> dict[str, Any]:
        if self._unusable:
            raise BadRow(self._unusable)
        return self._fields


def _read_object(record: Record, field: str, needs: str) -> dict[str, Any]:
    document = record.value()
    if not isinstance(document, dict):
        raise BadRow(
            f"the line is not a JSON object: each row must be one, on a line of its own, and {needs}"
        )
    if field in document:
        raise BadRow(f"the row already has `{field}`: choose another name for the result with --field")
    return document
