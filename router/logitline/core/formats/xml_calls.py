"""Calls with a tag for each argument. A string has no quotes, so the schema decides each value's type."""

import contextlib
import re
from typing import Any

from logitline.core.formats.calls import BARE_NAME, NAMED_CALL, CallSyntax
from logitline.core.formats.lark import Lark, either, literal
from logitline.core.formats.schemas import Budget, Schema, Unenforceable

_KEY = r"[^<>\n]+"
_END = "\n</parameter>\n"
# The chat templates write these as Python does.
_CONSTANTS = {"True": ("boolean", True), "False": ("boolean", False), "None": ("null", None)}
_NUMBER_LIKE = r"/\s*[+-]?[\d_]*(\d\.?|\.\d)[\d_]*([eE][+-]?[\d_]+)?\s*/"
# What transformers would take for the type, though it was meant as a string.
_LOOKALIKES = {
    "integer": _NUMBER_LIKE,
    "number": _NUMBER_LIKE,
    "boolean": r"/\s*(?i:true|false|0|1)\s*/",
    "array": r"/\s*\[(?s:.*)/",
    "object": r"/\s*\{(?s:.*)/",
}


class XmlCalls(CallSyntax):
    quotes_strings = False

    def __init__(self) -> None:
        self.openers = ["<tool_call>"]
        # Only the markup's own line breaks go, since an argument may be indented code.
        value = r"\n?(?P<value>.*?)(?:\n</parameter>|</parameter>(?=\s*(?:<parameter=|\Z)))"
        self.field = {
            "open_pattern": rf"<tool_call>\s*<function=(?P<name>{BARE_NAME})>",
            "close_pattern": r"</function>\s*</tool_call>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": f"<parameter=(?P<key>{_KEY})>{value}"},
            "repeats": True,
            "transform": NAMED_CALL,
        }

    def call(self, lark: Lark, name: str, arguments: Schema) -> str:
        def member(key: str | None, value: Schema) -> str:
            if key is None:
                if value.node not in ({}, {"type": "string"}):
                    raise Unenforceable("only arguments that are listed in `properties` can have a type")
                return f'"<parameter=" /{_KEY}/ ">\\n" {_value(lark, value.part({"type": "string"}))}'
            if not re.fullmatch(_KEY, key):
                raise Unenforceable(f"the argument {key!r} has no name that fits into a tag")
            return f'"<parameter=" {literal(key)} ">\\n" {_value(lark, value)}'

        inside = arguments.any_branch(lambda branch: branch.members(lark, member, ""))
        head, end = f"\n<function={name}>\n", "</function>\n</tool_call>"
        return f"{literal(head)} {inside} {lark.markup(end)}"

    def after_opener(self, lark: Lark, call: str, parallel: bool) -> str:
        further = f'("\\n"? {lark.markup(self.openers[0])} {call})*' if parallel else ""
        return f'{call} {further} "\\n"?'


def argument_types(parameters: Any, budget: Budget) -> dict[str, Any]:
    """As `properties` that have nothing but lists of types, since transformers follows no reference."""
    types: dict[str, set[str]] = {}
    # The schema of a tool that is not enforced may be anything.
    broken = (Unenforceable, RecursionError, AttributeError, LookupError, TypeError, ValueError)
    with contextlib.suppress(*broken):
        for branch in Schema.of_arguments(parameters, budget).branches():
            for key, value in branch.node.get("properties", {}).items():
                with contextlib.suppress(*broken):
                    types.setdefault(key, set()).update(each.type for each in branch.part(value).branches())
    # The first type that fits is taken, and 1 fits a boolean.
    return {key: {"type": sorted(names, reverse=True)} for key, names in types.items()}


def _value(lark: Lark, value: Schema) -> str:
    """With the tag that ends it."""
    branches = value.branches()
    strings = [branch for branch in branches if branch.type == "string"]
    others = [branch for branch in branches if branch.type != "string"]
    options = [
        literal(word + _END)
        for word, (kind, constant) in _CONSTANTS.items()
        if any(branch.node in ({"type": kind}, {"type": kind, "const": constant}) for branch in others)
    ]
    if not strings:
        return either([*options, f"{lark.json(value.standalone())} {literal(_END)}"])
    if others:
        options.append(
            f"{lark.json(value.part({'anyOf': [b.node for b in others]}).standalone())} {literal(_END)}"
        )
    bounded = sorted({branch.type for branch in others if len(branch.node) > 1} & _LOOKALIKES.keys())
    texts = either(branch.text() for branch in strings) + "".join(f" & ~{_LOOKALIKES[t]}" for t in bounded)
    text = lark.text(["</parameter>", "</tool_call>"], texts)
    return either([*options, lark.markup(_END, text)])
