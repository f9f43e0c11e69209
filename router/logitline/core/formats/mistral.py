"""Mistral's calls: a JSON list in the older templates, and in the newer a name and then [ARGS]."""

from logitline.core.formats.calls import BARE_NAME, NAMED_CALL, CallSyntax
from logitline.core.formats.json_calls import JsonCalls
from logitline.core.formats.lark import Lark, literal
from logitline.core.formats.schemas import Schema

ID_LENGTH = 9
_OPENER = "[TOOL_CALLS]"
_ID = f"/[A-Za-z0-9]{{{ID_LENGTH}}}/"  # a model may write one, as its history does, but it is not read

LISTED_CALLS = JsonCalls([_OPENER], listed=True, extra=rf'(", \"id\": \"" {_ID} "\"")?')


class MistralCalls(CallSyntax):
    def __init__(self) -> None:
        self.openers = [_OPENER]
        self.field = {
            "open_pattern": rf"\[TOOL_CALLS\]\s*(?P<name>{BARE_NAME})(?:\[CALL_ID\]\w*)?\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            "content": "json",
            "repeats": True,
            "transform": NAMED_CALL,
        }

    def call(self, lark: Lark, name: str, arguments: Schema) -> str:
        call_id = f"({lark.markup('[CALL_ID]')} {_ID})?"
        return f"{literal(name)} {call_id} {lark.markup('[ARGS]')} {lark.json(arguments.node)}"
