"""Gemma 4's calls: like JSON, but keys are bare and sorted, and a token stands on each side of a string."""

import json
import re
from typing import Any

from logitline.core.formats.calls import BARE_NAME, NAMED_CALL, CallSyntax
from logitline.core.formats.lark import ANY, Lark, either, literal
from logitline.core.formats.schemas import Schema, Unenforceable

_OPENER, _CLOSER, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_NOT_IN_STRINGS = (_QUOTE, _CLOSER, "\x01", "\x02")  # transformers keeps the last two for itself


class GemmaCalls(CallSyntax):
    def __init__(self) -> None:
        self.openers = [_OPENER]
        self.field = {
            "open_pattern": rf"<\|tool_call>call:(?P<name>{BARE_NAME})",
            "close": _CLOSER,
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [[_QUOTE, _QUOTE]]},
            "repeats": True,
            "transform": NAMED_CALL,
        }

    def call(self, lark: Lark, name: str, arguments: Schema) -> str:
        return f"{literal(f'call:{name}')} {_Values(lark).of(arguments)} {lark.markup(_CLOSER)}"


class _Values:
    """For one tool."""

    def __init__(self, lark: Lark) -> None:
        self._lark = lark
        self._rules: dict[str, str] = {}  # by schema, which may hold itself

    def of(self, schema: Schema) -> str:
        key = json.dumps(schema.node)
        if key not in self._rules:
            name = self._rules[key] = self._lark.new_name()
            self._lark.rule(schema.any_branch(self._branch), name)
        return self._rules[key]

    def _branch(self, branch: Schema) -> str:
        if branch.type == "string":
            return self._string(branch.text())
        if "const" in branch.node:
            branch.only("const")
            return self._constant(branch.node["const"])
        if branch.type == "array":
            return f'"[" {self._items(branch)} "]"'
        if branch.type == "object":
            return f'"{{" {branch.members(self._lark, self._member, ",", sort=True)} "}}"'
        return self._lark.json(branch.standalone())

    def _string(self, text: str = ANY) -> str:
        lark = self._lark
        return f"{lark.markup(_QUOTE)} {lark.markup(_QUOTE, lark.text(_NOT_IN_STRINGS, text))}"

    def _key(self, key: str) -> str:
        return literal(key) if re.fullmatch(r"\w+", key, re.ASCII) else self._string(literal(key))

    def _member(self, key: str | None, value: Schema) -> str:
        name = either(["/[A-Za-z0-9_]+/", self._string()]) if key is None else self._key(key)
        return f'{name} ":" {self.of(value)}'

    def _items(self, array: Schema) -> str:
        array.only("items", "prefixItems", "minItems", "maxItems")
        node = array.node
        least, most = int(node.get("minItems", 0)), int(node.get("maxItems", -1))
        fixed = node.get("prefixItems", [])
        if fixed or most == 0 or node.get("items") is False:
            if len(fixed) < least or 0 <= most < len(fixed):
                raise Unenforceable("an array with `prefixItems` has to allow just those")
            return ' "," '.join(self.of(array.part(item)) for item in fixed)
        item = self.of(array.part(node.get("items", True)))
        further = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{most - 1 if most > 0 else ""}}}'
        return f"({item} {further}){'' if least else '?'}"

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return self._string(literal(value))
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        if isinstance(value, dict):
            members = (f'{self._key(key)} ":" {self._constant(each)}' for key, each in value.items())
            return '"{" ' + ' "," '.join(members) + ' "}"'
        return literal(json.dumps(value))
