"""Fit tools, calls and results to a chat template, which passes over in silence what it does not know."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from logitline.core.formats import ReplyFormat
from logitline.errors import RequestError

Message = dict[str, Any]
Tools = Sequence[dict[str, Any]]
Render = Callable[[list[Message], dict[str, Any]], str]

_QUESTION = {"role": "user", "content": "?"}
_NAMES = ("probed_one", "probed_two")


class ToolHistory:
    """Finds by trial where the template reads tools, and how many of a message's calls it shows."""

    def __init__(self, render: Render, form: ReplyFormat | None) -> None:
        self._render, self._format = render, form
        function = {"name": _NAMES[0], "description": "", "parameters": {"type": "object", "properties": {}}}
        tools = [{"type": "function", "function": function}]
        places = ("tools", "xml_tools", "system")
        self._place = next((at for at in places if self._shows(*_with_tools([_QUESTION], {}, tools, at))), "")
        calls = [
            {"id": "123456789", "type": "function", "function": {"name": n, "arguments": {}}} for n in _NAMES
        ]
        beside = {"tools": [{"type": "function", "function": function | {"name": "other"}}]}
        self._calls_shown = max(
            self._shows([_QUESTION, {"role": "assistant", "content": "", "tool_calls": some}], beside)
            for some in (calls[:1], calls)
        )

    def fit(
        self, messages: list[Message], variables: dict[str, Any], tools: Tools
    ) -> tuple[list[Message], dict[str, Any]]:
        if not self._place:
            raise _refusal("tools" if tools else "messages", "cannot render tools, calls or results")
        messages = [self._fitted(message) for message in messages]
        return _with_tools(messages, variables, tools, self._place) if tools else (messages, variables)

    def _shows(self, messages: list[Message], variables: dict[str, Any]) -> int:
        with suppress(RequestError):
            text = self._render(messages, variables)
            return sum(name in text for name in _NAMES)
        return 0

    def _fitted(self, message: Message) -> Message:
        if "tool_call_id" in message:
            return message | {"tool_call_id": self._id(message["tool_call_id"])}
        if not (calls := message.get("tool_calls")):
            return message
        if self._calls_shown == 1 < len(calls):
            raise _refusal("messages", "renders only one call in a message")
        if not self._calls_shown:
            syntax = self._format and self._format.syntax
            if not (written := syntax and syntax.write([call["function"] for call in calls])):
                raise _refusal("messages", "cannot render earlier calls")
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            return rest | {"content": "\n".join(filter(None, (message["content"], written)))}
        message = message | {"tool_calls": [call | {"id": self._id(call["id"])} for call in calls]}
        if self._format and self._format.name == "harmony" and message["content"]:
            # Its template writes either one as the reasoning before a call, and refuses to have both.
            texts = filter(None, (message.get("reasoning_content"), message["content"]))
            return message | {"content": "", "reasoning_content": "\n".join(texts)}
        return message

    def _id(self, given: str) -> str:
        if self._format is None or self._format.id_length in (None, len(given)):
            return given
        return self._format.call_id(hashlib.sha256(given.encode(errors="ignore")).hexdigest())


def _refusal(field: str, problem: str) -> RequestError:
    return RequestError(f"`{field}`: This model's chat template {problem}.", param=field)


def _with_tools(
    messages: list[Message], variables: dict[str, Any], tools: Tools, place: str
) -> tuple[list[Message], dict[str, Any]]:
    if place != "system":
        return messages, variables | {place: list(tools)}
    # Phi-4's template reads them as JSON text in the system message.
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    listed = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
    return [messages[0] | {"tools": listed}, *messages[1:]], variables
