"""What a request asks of calls, and what all syntaxes for them share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec import Struct

from logitline.core.formats.lark import Lark, either
from logitline.core.formats.schemas import Budget, Schema, Unenforceable
from logitline.errors import RequestError

BARE_NAME = r'[^\s"\\<>()\[\]{}]+'  # of a function, where the markup around it is all that ends it
NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}

_IN_QUOTES = r'"(?:\\.|[^"\\\n])*'


def outside_strings(start: str) -> str:
    """A look-behind for a closer, which a JSON string may quote. `start` matches where the call began."""
    return rf'(?<!{start}(?:[^"\\<]|{_IN_QUOTES}")*{_IN_QUOTES})'


class Tool(Struct, frozen=True):
    name: str
    parameters: dict[str, Any] | None  # the JSON schema to enforce; None takes any object


class Calls(Struct, frozen=True):
    tools: tuple[Tool, ...]  # those that may be called
    required: bool  # at least one call and no text; else text, calls, or text and then calls
    parallel: bool  # more than one call is allowed


class CallSyntax(ABC):
    field: dict[str, Any]  # of a response template
    openers: Sequence[str]  # the markup that starts a reply's calls
    quotes_names: ClassVar[bool] = False
    quotes_strings: ClassVar[bool] = True

    @abstractmethod
    def call(self, lark: Lark, name: str, arguments: Schema) -> str:
        """One call of one tool."""

    def write(self, functions: Sequence[dict[str, Any]]) -> str:
        """Earlier calls, for a chat template that leaves them out. Empty where no such template is known."""
        return ""

    def after_opener(self, lark: Lark, call: str, parallel: bool) -> str:
        """All that is left of the reply, given the rule for any one call."""
        return f"{call} ({lark.markup(self.openers[0])} {call})*" if parallel else call

    def reply(self, lark: Lark, calls: Calls, answer: str | None, markers: Sequence[str], first: bool) -> str:
        """What follows any reasoning, whose `markers` are no text. If it is `first`, nothing precedes it."""
        rest = lark.rule(self.after_opener(lark, self.any_call(lark, calls), calls.parallel))
        if calls.required or answer:
            called = f"{either(map(lark.markup, self.openers))} {rest}"
            return called if calls.required else f"{called} | {answer}"
        text = lark.text([*self.openers, *markers])
        return f"{text} | {either(lark.markup(opener, text) for opener in self.openers)} {rest}"

    def any_call(self, lark: Lark, calls: Calls) -> str:
        budget = Budget()
        return lark.rule(either(self._checked_call(lark, tool, budget) for tool in calls.tools))

    def _checked_call(self, lark: Lark, tool: Tool, budget: Budget) -> str:
        try:
            if not (self.quotes_names or re.fullmatch(BARE_NAME, tool.name)):
                raise Unenforceable("its name has white space, a quote or a bracket")
            return self.call(lark, tool.name, Schema.of_arguments(tool.parameters, budget))
        except Unenforceable as error:
            why = str(error)
        except RecursionError:
            why = "its schema is too deep, or is defined by itself"
        except (AttributeError, LookupError, TypeError, ValueError):
            why = "its `parameters` are not a valid JSON schema"
        raise RequestError(
            f"A call of `{tool.name}` cannot be enforced in this model's format: {why}.", param="tools"
        )
