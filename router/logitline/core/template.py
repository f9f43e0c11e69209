"""A checkpoint's chat template, which turns messages into text."""

import inspect
import json
import re
from collections.abc import Callable
from datetime import date
from functools import cached_property
from typing import Any

from msgspec import Struct
from tokenizers import Tokenizer, models

from logitline.core.control import ControlTokens
from logitline.core.formats import ReplyFormat
from logitline.core.tool_history import Message, ToolHistory, Tools
from logitline.errors import RequestError
from logitline_protocol.files import Files, converted, one_line

_NOW = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


class _Named(Struct):
    name: str
    template: str


class _Settings(Struct):
    chat_template: str | list[_Named] | dict[str, str] | None = None


def read_templates(files: Files, settings: dict[str, Any]) -> dict[str, str]:
    """The `default` and perhaps one for `tool_use`, or neither. Files win over tokenizer_config.json."""
    found: Any
    if default := files.find("chat_template.jinja"):
        paths = {"default": default, "tool_use": files.find("additional_chat_templates/tool_use.jinja")}
        found = {name: path.read_text(encoding="utf-8") for name, path in paths.items() if path}
    else:
        found = converted(settings, _Settings, "tokenizer_config.json").chat_template or ""
    if isinstance(found, list):
        found = {entry.name: entry.template for entry in found}
    if isinstance(found, str):
        found = {"default": found}
    return {name: found[name] for name in ("default", "tool_use") if name in found and found.get("default")}


def on_date(source: str, today: date) -> str:
    """transformers lets no function into a template, so its clock is replaced in the source."""
    source = _NOW.sub(lambda call: json.dumps(today.strftime(call[2]), ensure_ascii=False), source)
    if "strftime_now(" in source:
        raise ValueError("`template_date` needs a template that calls strftime_now with a literal format")
    return source


class Template:
    def __init__(
        self,
        sources: dict[str, str],
        named_tokens: dict[str, str],
        control: ControlTokens,
        form: ReplyFormat | None,
    ) -> None:
        # This takes seconds, in which the workers can already start.
        from transformers import PreTrainedTokenizerFast

        # Only its rendering is used, so it needs no vocabulary.
        renderer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), chat_template=sources)  # type: ignore[no-untyped-call]
        self._apply: Callable[..., object] = renderer.apply_chat_template
        self._named_tokens, self._control, self._format = named_tokens, control, form
        self._knows_developer = "developer" in sources["default"]
        # Through these a request could replace the template with code of its own, or change what comes back.
        parameters = inspect.signature(self._apply).parameters
        self._reserved = {*parameters, "self", "conversations", "messages"} - {"documents"}

    @cached_property
    def _tool_history(self) -> ToolHistory:
        return ToolHistory(self._applied, self._format)

    def render(
        self,
        messages: list[Message],
        variables: dict[str, Any],
        tools: Tools,
        *,
        marked: bool,
        **options: bool,
    ) -> str:
        """With `marked`, the text has marks wherever the users' strings would make a control token."""
        if reserved := self._reserved.intersection(variables):
            raise RequestError(
                f"`chat_template_kwargs` cannot set `{min(reserved)}`.", param="chat_template_kwargs"
            )
        if not self._knows_developer:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        text = self._text(messages, variables | options, tools)
        if not marked:
            return text
        control = self._control
        marked_messages = [control.marked_message(message) for message in messages]
        marked_variables = {name: control.marked(value) for name, value in variables.items()}
        marked_tools = [control.marked(tool) for tool in tools]
        if (marked_messages, marked_variables, marked_tools) == (messages, variables, list(tools)):
            return text
        with_marks = self._text(marked_messages, marked_variables | options, marked_tools)
        # A mark can sway a template that looks into its strings, so it stays only where it is needed.
        return text if control.pattern.findall(text) == control.pattern.findall(with_marks) else with_marks

    def _text(self, messages: list[Message], arguments: dict[str, Any], tools: Tools) -> str:
        if tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            messages, arguments = self._tool_history.fit(messages, arguments, tools)
        return self._applied(messages, arguments)

    def _applied(self, messages: list[Message], arguments: dict[str, Any]) -> str:
        try:
            return str(self._apply(messages, tokenize=False, **self._named_tokens | arguments))
        except Exception as error:  # A template is a program, and raises what it likes.
            raise RequestError(
                f"The chat template refused `messages`: {one_line(error)}", param="messages"
            ) from None
