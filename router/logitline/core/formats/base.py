"""A format: reasoning, and then an answer or calls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from logitline.core.formats.calls import Calls, CallSyntax
from logitline.core.formats.lark import Grammar, Lark
from logitline.core.formats.reasoning import Reasoning
from logitline.core.formats.schemas import Budget
from logitline.core.formats.xml_calls import argument_types
from logitline.errors import RequestError

_GAP = r"/\n{1,2}/?"


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """`written` is always the prompt's text after the template's last start anchor."""

    name: str
    template: dict[str, Any]  # a response template
    reasoning_field: str | None
    calls_field: str | None
    control_ids: Mapping[str, int]
    # These are None also for a field of a foreign template whose syntax is not known.
    reasoning: Reasoning | None = None
    syntax: CallSyntax | None = None
    id_length: int | None = None  # if the chat template demands one

    def call_id(self, digest: str) -> str:
        return digest[: self.id_length] if self.id_length else f"call_{digest[:24]}"

    def parser_tools(self, tools: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """OpenAI's `tools`, in the form from which a ResponseParser gives the arguments their types."""
        if self.syntax is None or self.syntax.quotes_strings:
            return list(tools)
        budget = Budget()
        return [
            {
                "name": each["name"],
                "parameters": {"properties": argument_types(each.get("parameters"), budget)},
            }
            for each in (tool.get("function", tool) for tool in tools)
        ]

    def answer_lead(self, written: str) -> str:
        """What to append to a prompt so that the next token is the answer's, and not reasoning."""
        return self.reasoning.lead(written) if self.reasoning else ""

    def grammar(self, written: str, answer: Grammar | None, calls: Calls | None) -> Grammar:
        """Free reasoning, and then the answer or calls. Without `answer`, any text is one."""
        if calls and not calls.tools:
            if calls.required:
                raise RequestError("A call is required, but there is no tool to call.", param="tools")
            calls = None
        if not calls and (answer is None or self._is_at_answer(written)):
            return answer or ("regex", "(?s:.*)")
        lark = Lark(self.control_ids)
        embedded = lark.embed(answer) if answer and not (calls and calls.required) else None
        return lark.composed(self._reply(lark, written, embedded, calls))

    def _is_at_answer(self, written: str) -> bool:
        if self.reasoning:
            return bool(written.strip()) and not self.reasoning.is_open(written)
        if self.reasoning_field:
            raise RequestError(
                "A grammar cannot start after this model's reasoning: its response template does not mark "
                f"`{self.reasoning_field}` with literal text.",
                param="response_format",
            )
        return True

    def _syntax_after(self, written: str) -> CallSyntax:
        if self.syntax is None:
            why = "its response template has none"
            if self.calls_field:
                why = "its response template has a syntax for them that no grammar is known for"
            raise RequestError(f"This model's calls cannot be enforced: {why}.", param="tools")
        if any(opener in written for opener in self.syntax.openers):
            raise RequestError("Calls cannot be enforced in a message that has begun one.", param="tools")
        return self.syntax

    def _reply(self, lark: Lark, written: str, answer: str | None, calls: Calls | None) -> str:
        reasoning, blank = self.reasoning, not written.strip()
        markers = [reasoning.opener.rstrip()] if reasoning and blank else []
        # Free text has its own white space.
        gap = _GAP if answer or (calls and calls.required) else ""

        def rest(first: bool) -> str:
            if calls is None:
                return str(answer)
            return lark.rule(self._syntax_after(written).reply(lark, calls, answer, markers, first))

        if reasoning and blank:
            return (
                f"{lark.markup(reasoning.opener)} {reasoning.rest(lark)} {gap} {rest(False)} | {rest(True)}"
            )
        if reasoning and reasoning.is_open(written):
            return f"{reasoning.rest(lark)} {gap} {rest(False)}"
        return f"{'' if blank or written[-1].isspace() else gap} {rest(blank)}"
