"""Calls as JSON objects with a name and arguments, after a marker: one for each, or one for a list of all."""

import json
import re
from collections.abc import Sequence
from typing import Any

from logitline.core.formats.calls import CallSyntax, outside_strings
from logitline.core.formats.lark import NOTHING, Lark, literal
from logitline.core.formats.schemas import Schema


class JsonCalls(CallSyntax):
    """`space` may stand inside the markers and between calls, and `extra` after the arguments."""

    quotes_names = True

    def __init__(
        self,
        openers: Sequence[str],
        closer: str = "",
        *,
        listed: bool = False,
        space: str = '" "?',
        keys: tuple[str, str] = ("name", "arguments"),
        extra: str = NOTHING,
    ) -> None:
        self.openers, self._closer, self._listed = openers, closer, listed
        self._space, self._keys, self._extra = space, keys, extra
        field: dict[str, Any] = {"open": list(openers), "content": "json", "repeats": True}
        if closer:
            start = re.escape(openers[0]) + r"[\s\[]*\{\s*" + re.escape(json.dumps(keys[0]))
            field["close_pattern"] = re.escape(closer) + outside_strings(start)
        if listed:
            function = {"name": "{name}", "arguments": "{arguments}"}
            field |= {"transform_each": True, "transform": {"type": "function", "function": function}}
        self.field = {"transform": {"type": "function", "function": "{content}"}} | field

    def call(self, lark: Lark, name: str, arguments: Schema) -> str:
        name_key, arguments_key = map(json.dumps, self._keys)
        head = f"{{{name_key}: {json.dumps(name, ensure_ascii=False)}, {arguments_key}: "
        return f'{literal(head)} {lark.json(arguments.node)} {self._extra} "}}"'

    def write(self, functions: Sequence[dict[str, Any]]) -> str:
        calls = [dict(zip(self._keys, (each["name"], each["arguments"]), strict=True)) for each in functions]
        if self._listed:
            return self.openers[0] + json.dumps(calls, ensure_ascii=False) + self._closer
        texts = (json.dumps(call, ensure_ascii=False) for call in calls)
        return "\n".join(f"{self.openers[0]}\n{text}\n{self._closer}" for text in texts)

    def after_opener(self, lark: Lark, call: str, parallel: bool) -> str:
        if self._listed:
            call = f'"[" {call} (", " {call})* "]"' if parallel else f'"[" {call} "]"'
        space = self._space
        block = lark.rule(
            f"{space} {call}" + (f" {space} {lark.markup(self._closer)}" if self._closer else "")
        )
        if self._listed or not parallel:
            return block
        return f"{block} ({space} {lark.markup(self.openers[0])} {block})*"
