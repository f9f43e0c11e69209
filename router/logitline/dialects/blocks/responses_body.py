"""The body of POST /v1/responses, and the chat that it means."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from logitline.dialects.blocks.call import ChatFields, Turn
from logitline.dialects.bodies.idle import Idle
from logitline.dialects.bodies.strict import Count, Strict
from logitline.dialects.fields.messages import Effort, Message
from logitline.dialects.fields.structured import JsonObjectFormat, JsonSchemaFormat, NamedSchema, TextFormat
from logitline.dialects.fields.tools import (
    Allowed,
    AllowedTools,
    FunctionTool,
    NamedTool,
    ToolChoice,
    ToolName,
)
from logitline.dialects.openai.body import StreamOptions
from logitline.dialects.openai.chat import ChatBody
from logitline.errors import RequestError

_LOGPROBS = "message.output_text.logprobs"
_STORED = ("previous_response_id", "conversation", "prompt", "background")


class TextPiece(Strict, kw_only=True):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal"]
    text: str = ""
    refusal: str = ""
    # Of output that is sent back.
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None


class InputItem(Strict, kw_only=True):
    """One struct for all kinds, since a message need not say its type."""

    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[TextPiece] | None = None
    summary: tuple[TextPiece, ...] = ()
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[TextPiece] | None = None
    # Of output that is sent back.
    id: Any = None
    status: Any = None
    phase: Any = None
    encrypted_content: Any = None
    parsed_arguments: Any = None
    logprobs: Any = None


class FlatTool(Strict, kw_only=True, tag="function"):
    idle: ClassVar[Idle] = {"defer_loading": (False,), "async": (False,), "allowed_callers": (["direct"],)}

    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class NamedFunction(Strict, tag="function"):
    name: str


class AllowedFunctions(Strict, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[NamedFunction]


class SchemaFormat(NamedSchema, tag="json_schema"):
    pass


class TextOptions(Strict, kw_only=True):
    idle: ClassVar[Idle] = {"verbosity": ("medium",)}

    format: TextFormat | JsonObjectFormat | SchemaFormat | None = None


class ReasoningOptions(Strict, kw_only=True):
    idle: ClassVar[Idle] = {"context": ("auto",), "mode": ("standard",)}

    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None  # the whole reasoning is given instead


class ResponsesBody(ChatFields, kw_only=True):
    idle: ClassVar[Idle] = {"truncation": ("disabled",), "context_management": ([],), "priority": (0,)}

    input: str | list[InputItem]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: tuple[FlatTool, ...] = ()
    tool_choice: Literal["none", "auto", "required"] | NamedFunction | AllowedFunctions = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    # Reasoning comes in the clear, and can be sent back so.
    include: tuple[Literal["message.output_text.logprobs", "reasoning.encrypted_content"], ...] = ()
    metadata: dict[str, Any] | None = None
    stream_options: StreamOptions | None = None
    store: bool = False  # true is OpenAI's default, so it passes; the reply says that nothing is stored
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: bool = False

    def as_chat(self) -> ChatBody:
        for field in _STORED:
            if getattr(self, field):
                raise RequestError(
                    f"`{field}` needs stored state, and this server keeps none: send every item in `input`.",
                    param=field,
                )
        form = self.text and self.text.format
        return self.chat(
            messages=self._messages(),
            max_tokens=self.max_output_tokens,
            logprobs=_LOGPROBS in self.include or self.top_logprobs > 0,
            tools=tuple(FunctionTool.of(t.name, t.description, t.parameters, t.strict) for t in self.tools),
            tool_choice=self._tool_choice(),
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=JsonSchemaFormat(form) if isinstance(form, SchemaFormat) else form,
            reasoning_effort=self.reasoning and self.reasoning.effort,
        )

    def _tool_choice(self) -> ToolChoice:
        match choice := self.tool_choice:
            case NamedFunction():
                return NamedTool.of(choice.name)
            case AllowedFunctions():
                return AllowedTools(Allowed(choice.mode, [NamedTool.of(each.name) for each in choice.tools]))
        return choice

    def _messages(self) -> list[Message]:
        messages = [Message(role="system", content=self.instructions)] if self.instructions else []
        items = [InputItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        if not items:
            raise RequestError("`input` needs at least one item.", param="input")
        turn = Turn(messages)
        for place, item in enumerate(items):
            for field in _NEEDED[item.type]:
                if getattr(item, field) is None:
                    path = f"input[{place}].{field}"
                    raise RequestError(f"`{path}`: This field is required.", param=path)
            if item.type == "reasoning":
                turn.think(_text(item.content or item.summary))
            elif item.type == "function_call":
                turn.call(item.call_id or "", item.name or "", item.arguments or "")
            elif item.type == "function_call_output":
                messages.append(Message(role="tool", content=_text(item.output), tool_call_id=item.call_id))
            elif item.role == "assistant":
                turn.say(_text(item.content))
            else:
                messages.append(Message(role=item.role or "user", content=_text(item.content)))
        return messages


_NEEDED = {
    "message": ("role", "content"),
    "reasoning": (),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
}


def _text(content: str | Sequence[TextPiece] | None) -> str:
    return content if isinstance(content, str) else "\n".join(p.text or p.refusal for p in content or ())
