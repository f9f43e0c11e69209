"""The forms that a row can have, and which of them its fields make."""

import json
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from logitline.tools.files.records import BadRow

Messages = list[dict[str, Any]]


class Tokenizing(Struct, kw_only=True):
    """The fields of /tokenize for a text."""

    add_special_tokens: bool | None = None


class Templating(Struct, kw_only=True):
    """The fields of /tokenize for a chat."""

    chat_template_kwargs: dict[str, Any] | None = None
    sanitize_control_tokens: bool | None = None
    tools: Any = None


class Text(Tokenizing):
    text: str


class Continuation(Tokenizing):
    prompt: str
    continuation: str


class Chat(Templating):
    messages: Messages
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class Completion(Templating):
    prompt: str | Messages
    completion: str | Messages
    add_special_tokens: bool | None = None


class Preference(Templating):
    chosen: str | Messages
    rejected: str | Messages
    prompt: str | Messages | None = None
    add_special_tokens: bool | None = None


class Ids(Struct):
    input_ids: list[int]
    attention_mask: list[int | bool] | None = None
    labels: list[int] | None = None
    completion_mask: list[int | bool] | None = None
    assistant_masks: list[int | bool] | None = None


Task = Text | Continuation | Chat | Completion | Preference | Ids

# Where a row has several, the first holds. The first three have always excluded each other.
_REQUIRED: dict[type[Task], tuple[str, ...]] = {
    Text: ("text",),
    Continuation: ("prompt", "continuation"),
    Chat: ("messages",),
    Ids: ("input_ids",),
    Preference: ("chosen", "rejected"),
    Completion: ("prompt", "completion"),
}
_REQUIRED_KEYS = tuple(key for keys in _REQUIRED.values() for key in keys)
_FIRST_FORMS = (Text, Continuation, Chat)
# A row's error names the first field at fault, so the order is part of an output's bytes.
_CHAT_OPTIONS = ("chat_template_kwargs", "add_generation_prompt", "continue_final_message")
# Other programs give these to the chat template, so a row that has one means another text.
_TEMPLATE_VARIABLES = ("documents", "enable_thinking", "reasoning_effort")
_NOT_RENDERED = ("chat_template", "functions")
_TEXTS = ("text", "prompt", "continuation", "completion", "chosen", "rejected")

FIELDS = tuple(
    dict.fromkeys(
        [*(key for form in _REQUIRED for key in form.__struct_fields__), *_TEMPLATE_VARIABLES, *_NOT_RENDERED]
    )
)


class Forms:
    """Reads rows by the rules of one format of the output. No I/O."""

    def __init__(self, columns: dict[str, str], output_format: int) -> None:
        self._columns = columns
        self._is_current = output_format > 2
        self._known = tuple(_REQUIRED) if self._is_current else _FIRST_FORMS
        self.needs = (
            "a row needs `text`, `messages`, `input_ids`, `prompt` with `continuation` or `completion`, "
            "or `chosen` with `rejected` (for other names: --column text=NAME)"
            if self._is_current
            else "a row needs `text`, `prompt` with `continuation`, or `messages`"
        )

    def fields(self, document: dict[str, Any]) -> dict[str, Any]:
        """Under our names. A mapping to no name hides a field."""
        mapped = {ours: document.get(theirs) if theirs else None for ours, theirs in self._columns.items()}
        return {key: value for key, value in (document | mapped).items() if value is not None}

    def lacks(self, names: list[str]) -> str | None:
        """What keeps every row of a table with these columns from being scored."""
        fields = self.fields(dict.fromkeys(names, "a value"))
        if (unmapped := self._unmapped(fields)) or self.fitting(fields):
            return unmapped
        spelled = {name.strip().lower(): name for name in names}
        near = [f"--column '{key}={name}'" for key, name in spelled.items() if key != name and key in FIELDS]
        return f"case and spaces count in a name: give {' '.join(near)}" if near else self.needs

    def fitting(self, fields: dict[str, Any]) -> list[type[Task]]:
        """Where there is a choice: forms with a mapped column, and then those that have no empty cell."""
        forms = [form for form in self._known if all(key in fields for key in _REQUIRED[form])]
        if not self._is_current:
            return forms
        named = {key for key, theirs in self._columns.items() if theirs}
        most = max((len(named.intersection(_REQUIRED[form])) for form in forms), default=0)
        forms = [form for form in forms if len(named.intersection(_REQUIRED[form])) == most]
        return [form for form in forms if all(fields[key] != "" for key in _REQUIRED[form])] or forms

    def form(self, fields: dict[str, Any]) -> type[Task]:
        forms = self.fitting(fields)
        is_named = bool(forms) and any(self._columns.get(key) for key in _REQUIRED[forms[0]])
        if not is_named and (unmapped := self._unmapped(fields, _REQUIRED_KEYS)):
            raise BadRow(unmapped)
        if not forms:
            raise BadRow(self._unmapped(fields) or self.needs)
        if sum(form in _FIRST_FORMS for form in forms) > 1:
            raise BadRow(f"{self.needs}, and only one of them")
        return forms[0]

    def options(self, fields: dict[str, Any]) -> list[str]:
        """The fields that the row has beside those of its form. Tables fill gaps with empty values."""
        form = self.form(fields)
        keys = [*_CHAT_OPTIONS] if form is Chat else []
        keys += [key for key in form.__struct_fields__ if key not in (*_REQUIRED[form], *keys)]
        if issubclass(form, Templating) and (form is Chat or isinstance(fields[_REQUIRED[form][-1]], list)):
            keys += (*_TEMPLATE_VARIABLES, *_NOT_RENDERED)
        return [key for key in keys if key in fields and (key in _TEXTS or fields[key] not in ("", [], {}))]

    def task(self, fields: dict[str, Any], with_options: bool = True) -> Task:
        form = self.form(fields)
        options = self.options(fields) if with_options else []
        for key in options:
            if key in _TEMPLATE_VARIABLES:
                raise BadRow(f"`{key}` reaches the chat template only from inside `chat_template_kwargs`")
            if key in _NOT_RENDERED:
                raise BadRow(f"`{key}` cannot be rendered: rename the field, or give the row as `text`")
        try:
            given = {key: self._value(key, fields[key]) for key in (*_REQUIRED[form], *options)}
            task: Task = msgspec.convert(given, form)
            msgspec.json.encode(task)
        except msgspec.ValidationError as error:
            raise BadRow(str(error)) from None
        except UnicodeEncodeError:
            raise BadRow("the text has half of a surrogate pair") from None
        return task

    def _value(self, key: str, value: Any) -> Any:
        """A cell holds what is no text as JSON, and data sets keep `tools` that way in any format."""
        if self._is_current and isinstance(value, str) and key not in _TEXTS:
            with suppress(ValueError, RecursionError):
                return json.loads(value.lower() if value.isalpha() else value)  # a spreadsheet's TRUE
        return value

    def _unmapped(self, fields: dict[str, Any], among: tuple[str, ...] = FIELDS) -> str | None:
        missing = (
            f"there is no `{theirs}` for --column {ours}={theirs}"
            for ours, theirs in self._columns.items()
            if theirs and ours in among and ours not in fields
        )
        return next(missing, None)


def described(form: type[Task]) -> str:
    return " with ".join(f"`{key}`" for key in _REQUIRED[form])


def flag_for(form: type[Task]) -> str:
    """What makes this form the one that holds."""
    return "--column {0}={0}".format(_REQUIRED[form][-1])
