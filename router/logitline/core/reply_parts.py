"""What a chat's reply consists of. A part's `end` counts the tokens so far."""

from msgspec import Struct


class Text(Struct, tag="text"):
    end: int
    text: str


class Reasoning(Struct, tag="reasoning"):
    end: int
    text: str


class ToolCall(Struct, tag="tool_call"):
    end: int
    index: int
    id: str
    name: str
    arguments: str  # a JSON object


Part = Text | Reasoning | ToolCall
