"""Llama 3's call: one JSON object that is the whole reply, or that follows <|python_tag|>."""

from collections.abc import Sequence

from logitline.core.formats.calls import BARE_NAME, NAMED_CALL, Calls, CallSyntax
from logitline.core.formats.lark import ANY, Lark, literal
from logitline.core.formats.schemas import Node, Schema

_TAG = "<|python_tag|>"
_BEFORE_NAME = r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"'
_AFTER_NAME = r'"\s*,\s*"(?:parameters|arguments)"\s*:'


class LlamaCalls(CallSyntax):
    """Never several, since the chat template refuses a history that has them."""

    def __init__(self) -> None:
        self.openers = [_TAG]
        self.field = {
            "open_pattern": rf"(?:\A|<\|python_tag\|>){_BEFORE_NAME}(?P<name>{BARE_NAME}){_AFTER_NAME}",
            "close_pattern": r"\}\s*\Z",
            "content": "json",
            "repeats": True,
            "transform": NAMED_CALL,
        }

    def call(self, lark: Lark, name: str, arguments: Schema) -> str:
        head = rf'/\{{("type": ?"function", ?)?"name": ?"/ {literal(name)} /", ?"parameters": ?/'
        return f'{lark.terminal(head)} {lark.json(arguments.node)} "}}"'

    def reply(self, lark: Lark, calls: Calls, answer: str | None, markers: Sequence[str], first: bool) -> str:
        tag = f"({lark.markup(_TAG)}){'?' if first else ''}"
        if answer and not calls.required:
            return f"{tag} {_WholeObjects().any_call(lark, calls)} | {answer}"
        call = self.any_call(lark, calls)
        if calls.required:
            return f"{tag} {call}"
        text = lark.text([_TAG, *markers], f"{ANY} & ~(/{_BEFORE_NAME}{BARE_NAME}{_AFTER_NAME}/ {ANY})")
        return f"{text} | ({tag} | {lark.markup(_TAG, text)}) {call}"


class _WholeObjects(LlamaCalls):
    """Beside an answer in JSON, whose opening brace the lexer would give up for a call's longer head."""

    def call(self, lark: Lark, name: str, arguments: Schema) -> str:
        def whole(parameters: Node) -> Node:
            properties = {"name": {"const": name}, "parameters": parameters}
            closed = {"required": list(properties), "additionalProperties": False}
            return {"type": "object", "properties": properties} | closed

        return lark.json(arguments.standalone(whole))
