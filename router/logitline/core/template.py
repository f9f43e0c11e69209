"""A checkpoint's chat template, which turns messages into text."""

import inspect
from collections.abc import Callable
from typing import Any

from msgspec import Struct
from tokenizers import Tokenizer, models

from logitline.core.control import ControlTokens
from logitline.errors import RequestError
from logitline_protocol.files import Files, converted, one_line


class _Named(Struct):
    name: str
    template: str


class _Settings(Struct):
    chat_template: str | list[_Named] | dict[str, str] | None = None


def read_template(files: Files, settings: dict[str, Any]) -> str:
    """Empty if there is none. A file of its own wins over tokenizer_config.json."""
    if path := files.find("chat_template.jinja"):
        return path.read_text(encoding="utf-8")
    found = converted(settings, _Settings, "tokenizer_config.json").chat_template or ""
    if isinstance(found, list):
        found = {entry.name: entry.template for entry in found}
    return found if isinstance(found, str) else found.get("default", "")


class Template:
    def __init__(self, source: str, named_tokens: dict[str, str], control: ControlTokens) -> None:
        # This takes seconds, in which the workers can already start.
        from transformers import PreTrainedTokenizerFast

        # Only its rendering is used, so it needs no vocabulary.
        renderer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), chat_template=source)  # type: ignore[no-untyped-call]
        self._apply: Callable[..., object] = renderer.apply_chat_template
        self._named_tokens, self._control = named_tokens, control
        self._knows_developer = "developer" in source
        # Through these a request could replace the template with code of its own, or change what comes back.
        parameters = inspect.signature(self._apply).parameters
        self._reserved = {*parameters, "self", "conversations", "messages"} - {"documents"}

    def render(
        self, messages: list[dict[str, str]], variables: dict[str, Any], *, marked: bool, **options: bool
    ) -> str:
        """With `marked`, the text has marks wherever the users' strings would make a control token."""
        if reserved := self._reserved.intersection(variables):
            raise RequestError(
                f"`chat_template_kwargs` cannot set `{min(reserved)}`.", param="chat_template_kwargs"
            )
        if not self._knows_developer:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        text = self._text(messages, variables | options)
        if not marked:
            return text
        control = self._control
        marked_messages = [control.marked_message(message) for message in messages]
        marked_variables = {name: control.marked(value) for name, value in variables.items()}
        if marked_messages == messages and marked_variables == variables:
            return text
        with_marks = self._text(marked_messages, marked_variables | options)
        # A mark can sway a template that looks into its strings, so it stays only where it is needed.
        return text if control.pattern.findall(text) == control.pattern.findall(with_marks) else with_marks

    def _text(self, messages: list[dict[str, str]], arguments: dict[str, Any]) -> str:
        try:
            return str(self._apply(messages, tokenize=False, **self._named_tokens | arguments))
        except Exception as error:  # A template is a program, and raises what it likes.
            raise RequestError(
                f"The chat template refused `messages`: {one_line(error)}", param="messages"
            ) from None
