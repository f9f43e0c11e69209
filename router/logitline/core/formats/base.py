"""What every format has."""

from typing import Any

from msgspec import Struct

from logitline.errors import RequestError
from logitline_protocol.lines import GrammarKind


class Tool(Struct, frozen=True):
    name: str
    parameters: dict[str, Any] | None  # the JSON schema to enforce; None takes any object


class Calls(Struct, frozen=True):
    tools: tuple[Tool, ...]  # those that may be called
    required: bool  # at least one call and no text; else text, calls, or text and then calls
    parallel: bool  # more than one call is allowed


class ReplyFormat:
    def __init__(
        self, name: str, template: dict[str, Any], reasoning_field: str | None, calls_field: str | None
    ) -> None:
        self.name, self.template = name, template
        self.reasoning_field, self.calls_field = reasoning_field, calls_field

    def call_id(self, digest: str) -> str:
        return f"call_{digest[:24]}"

    def answer_lead(self, written: str) -> str:
        """What to append to a prompt so that the next token is the answer's."""
        return "\n</think>\n\n" if written.rfind("<think>") > written.rfind("</think>") else ""

    def grammar(
        self, written: str, answer: tuple[GrammarKind, str] | None, calls: Calls | None
    ) -> tuple[GrammarKind, str]:
        if calls or answer is None:
            raise RequestError(f"The `{self.name}` format cannot enforce calls.", param="tools")
        return answer
