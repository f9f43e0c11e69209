"""One line of the input, and the line of output that it becomes. No I/O."""

import math
from typing import Any

import msgspec
from msgspec import Struct

from logitline.tools.files.records import BadRow, Record

_FORMS = "a row needs `text`, `prompt` with `continuation`, or `messages`"


# The optional fields are those of /tokenize.


class Text(Struct):
    text: str
    add_special_tokens: bool | None = None


class Continuation(Struct):
    prompt: str
    continuation: str
    add_special_tokens: bool | None = None


class Chat(Struct):
    messages: list[dict[str, Any]]
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    sanitize_control_tokens: bool | None = None
    tools: Any = None


Task = Text | Continuation | Chat

_REQUIRED: dict[type[Task], tuple[str, ...]] = {
    Text: ("text",),
    Continuation: ("prompt", "continuation"),
    Chat: ("messages",),
}
# Other programs give these to the chat template, so a row that has one means another text.
_TEMPLATE_VARIABLES = ("documents", "enable_thinking", "reasoning_effort")
_NOT_RENDERED = ("chat_template", "functions")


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

    def __init__(self, record: Record, field: str) -> None:
        self.record = record
        self.number = record.number
        data = record.text.encode(errors="surrogateescape")
        self._document: dict[str, Any] = {}
        self._unusable = ""
        key = msgspec.json.encode(field)
        try:
            self._document = _read_object(record, field)
        except BadRow as error:
            self._unusable = str(error)
            quoted = msgspec.json.encode(data.decode(errors="replace"))
            self.opening = b'{%b:{"row":%b,' % (key, quoted)
        else:
            self.opening = b"%b%b%b:{" % (data[:-1], b"," if self._document else b"", key)

    def task(self, with_options: bool = True) -> Task:
        form = self.form()
        options = self.options() if with_options else []
        for key in options:
            if key in _TEMPLATE_VARIABLES:
                raise BadRow(f"`{key}` reaches the chat template only from inside `chat_template_kwargs`")
            if key in _NOT_RENDERED:
                raise BadRow(f"`{key}` cannot be rendered: rename the field, or give the row as `text`")
        try:
            task: Task = msgspec.convert(
                {key: self._document[key] for key in (*_REQUIRED[form], *options)}, form
            )
            msgspec.json.encode(task)
        except msgspec.ValidationError as error:
            raise BadRow(str(error)) from None
        except UnicodeEncodeError:
            raise BadRow("the text has half of a surrogate pair") from None
        return task

    def options(self) -> list[str]:
        """The fields that the row has to say how it is tokenized. Tables fill gaps with empty values."""
        form = self.form()
        keys = [key for key in form.__struct_fields__ if key not in _REQUIRED[form]]
        keys += (*_TEMPLATE_VARIABLES, *_NOT_RENDERED) if form is Chat else ()
        return [key for key in keys if self._document.get(key) not in (None, "", [], {})]

    def form(self) -> type[Task]:
        if self._unusable:
            raise BadRow(self._unusable)
        given = {key for key, value in self._document.items() if value is not None}
        fitting = [form for form, keys in _REQUIRED.items() if given.issuperset(keys)]
        if len(fitting) != 1:
            raise BadRow(f"{_FORMS}, and only one of them" if fitting else _FORMS)
        return fitting[0]

    def output(self, result: Scored | Failed) -> bytes:
        return self.opening + msgspec.json.encode(result)[1:] + b"}\n"


def _read_object(record: Record, field: str) -> dict[str, Any]:
    document = record.value()
    if not isinstance(document, dict):
        raise BadRow(
            f"the line is not a JSON object: each row must be one, on a line of its own, and {_FORMS}"
        )
    if field in document:
        raise BadRow(f"the row already has `{field}`: choose another name for the result with --field")
    return document
