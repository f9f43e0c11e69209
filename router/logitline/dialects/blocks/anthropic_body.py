"""The body of POST /v1/messages, and the chat that it means."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from logitline.dialects.blocks.call import ChatFields, Turn
from logitline.dialects.bodies.idle import Idle
from logitline.dialects.bodies.strict import Count, Strict
from logitline.dialects.fields.messages import Effort, Message
from logitline.dialects.fields.structured import JsonSchemaFormat, NamedSchema
from logitline.dialects.fields.tools import FunctionTool, NamedTool, ToolName
from logitline.dialects.openai.chat import ChatBody
from logitline.errors import RequestError


class Cacheable(Strict, kw_only=True):
    cache_control: Any = None  # every prefix is cached


class TextBlock(Cacheable, tag="text"):
    idle: ClassVar[Idle] = {"citations": ([],)}

    text: str
    parsed_output: Any = None  # of output that is sent back


class ThinkingBlock(Cacheable, tag="thinking"):
    thinking: str
    signature: str = ""


class UseBlock(Cacheable, tag="tool_use"):
    idle: ClassVar[Idle] = {"caller": ({"type": "direct"},)}

    id: str
    name: str
    input: dict[str, Any]


class ResultBlock(Cacheable, tag="tool_result"):
    tool_use_id: str
    content: str | list[TextBlock] = ""
    is_error: bool = False  # no chat template has a place for it, so the content has to say so


class BlockMessage(Strict):
    role: Literal["system", "user", "assistant"]
    content: str | list[TextBlock | ThinkingBlock | UseBlock | ResultBlock]

    def blocks(self) -> list[TextBlock | ThinkingBlock | UseBlock | ResultBlock]:
        return [TextBlock(self.content)] if isinstance(self.content, str) else self.content or [TextBlock("")]


class ClientTool(Cacheable, kw_only=True):
    idle: ClassVar[Idle] = {
        "allowed_callers": (["direct"],),
        "defer_loading": (False,),
        "eager_input_streaming": (False, True),
        "input_examples": ([],),
    }

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False


class UseChoice(Strict, kw_only=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Strict, kw_only=True):
    idle: ClassVar[Idle] = {"display": ("summarized",)}

    type: Literal["enabled", "disabled", "adaptive"] = "adaptive"
    budget_tokens: Count | None = None


class OutputFormat(Strict, tag="json_schema"):
    schema: dict[str, Any]


class OutputConfig(Strict, kw_only=True):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class MessagesBody(ChatFields, kw_only=True):
    idle: ClassVar[Idle] = {"speed": ("standard",), "mcp_servers": ([],)}

    messages: Annotated[list[BlockMessage], Meta(min_length=1)]
    system: str | list[TextBlock] = ""
    max_tokens: Count | None = None
    stop_sequences: tuple[Annotated[str, Meta(min_length=1)], ...] = ()
    tools: tuple[ClientTool, ...] = ()
    tool_choice: UseChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    logprobs: bool = False
    cache_control: Any = None

    def as_chat(self, takes_effort: bool) -> ChatBody:
        choice, output = self.tool_choice or UseChoice(), self.output_config or OutputConfig()
        thinking, variables = self.thinking or Thinking(), self.chat_template_kwargs or {}
        effort: Effort | None = output.effort
        if thinking.type == "disabled":
            effort = "none"
        elif thinking.type == "enabled":
            effort = effort or "medium"
        elif effort == "high" and not takes_effort:  # Anthropic's default
            effort = None
        if thinking.budget_tokens is not None:
            variables = {"thinking_budget": thinking.budget_tokens} | variables
        choices = {"any": "required", "tool": NamedTool.of(choice.name)}
        messages = self._messages()
        return self.chat(
            messages=messages,
            continue_final_message=messages[-1].role == "assistant",
            max_tokens=self.max_tokens,
            stop=[*self.stops, *self.stop_sequences],
            logprobs=self.logprobs,
            tools=tuple(FunctionTool.of(t.name, t.description, t.input_schema, t.strict) for t in self.tools),
            tool_choice=choices.get(choice.type, choice.type),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            response_format=output.format and JsonSchemaFormat(NamedSchema(schema=output.format.schema)),
            reasoning_effort=effort,
            chat_template_kwargs=variables,
        )

    def _messages(self) -> list[Message]:
        messages = [Message(role="system", content=_text(self.system))] if self.system else []
        turn = Turn(messages)
        for place, message in enumerate(self.messages):
            role, texts = message.role, []
            for block in message.blocks():
                match role, block:
                    case "assistant", TextBlock():
                        turn.say(block.text)
                    case "assistant", ThinkingBlock():
                        turn.think(block.thinking)
                    case "assistant", UseBlock():
                        turn.call(block.id, block.name, block.input)
                    case "user", ResultBlock():
                        result = _text(block.content)
                        messages.append(Message(role="tool", content=result, tool_call_id=block.tool_use_id))
                    case _, TextBlock():
                        texts.append(block)
                    case _:
                        path, kind = f"messages[{place}].content", block.__struct_config__.tag
                        raise RequestError(f"`{path}`: The role {role} has no {kind} blocks.", param=path)
            if texts:
                messages.append(Message(role=role, content=_text(texts)))
        return messages


def _text(content: str | list[TextBlock]) -> str:
    return content if isinstance(content, str) else "\n".join(block.text for block in content)
