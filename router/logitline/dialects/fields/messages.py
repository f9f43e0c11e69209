"""Chat messages, and the ids that the model's template makes of them."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, Protocol

import msgspec
from msgspec import Meta, Struct

from logitline.core import Service
from logitline.dialects.bodies.scanning import count_numbers
from logitline.dialects.bodies.strict import Strict
from logitline.dialects.fields.tools import FunctionTool, for_template
from logitline.errors import RequestError
from logitline.limits import Limits

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_FRAME_CHARACTERS = 16  # what a message or a value counts for even when it is empty


class TextPart(Strict, tag="text"):
    text: str
    cache_control: Any = None  # every prefix is cached


class RefusalPart(Strict, tag="refusal", rename={"text": "refusal"}):
    text: str


class CalledFunction(Strict):
    name: str
    arguments: str | dict[str, Any] = ""
    parsed_arguments: Any = None


class EarlierCall(Strict, kw_only=True):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int = 0


class Message(Strict, kw_only=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart | RefusalPart] | None = None
    refusal: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[EarlierCall] = msgspec.field(default_factory=list)
    tool_call_id: str | None = None
    # These change nothing. The SDKs' own messages have them, and are sent back as history.
    type: Any = None
    annotations: Any = None
    parsed: Any = None
    provider_specific_fields: Any = None


Messages = Annotated[list[Message], Meta(min_length=1)]


class TemplateOptions(Protocol):
    add_generation_prompt: bool | None
    continue_final_message: bool
    chat_template_kwargs: dict[str, Any] | None
    tools: tuple[FunctionTool, ...]
    documents: tuple[dict[str, Any], ...]
    reasoning_effort: Effort | None

    @property
    def sanitize_control_tokens(self) -> bool | None:
        """None is true."""


class ChatPrompt(NamedTuple):
    ids: list[int]  # with their special tokens
    written: str  # what it has of the reply, if the model has a response template
    tools: list[dict[str, Any]]


def chat_prompt(service: Service, messages: list[Message], options: TemplateOptions) -> ChatPrompt:
    continued = options.continue_final_message
    if continued and options.add_generation_prompt:
        raise RequestError(
            "`continue_final_message` cannot be combined with `add_generation_prompt`.",
            param="continue_final_message",
        )
    tokenizer, marked = service.tokenizer, options.sanitize_control_tokens is not False
    variables = _variables(service, options)
    # Rendering copies everything several times, so what cannot fit is refused before that.
    service.check_characters(characters(messages) + characters(variables) + characters(options.tools))
    opened = options.add_generation_prompt is not False and not continued
    listed = for_template(options.tools) if options.tools else []
    text = tokenizer.render_chat(
        _history(messages, service.config.limits),
        add_generation_prompt=opened,
        continue_final_message=continued,
        variables=variables,
        tools=listed,
        marked=marked,
    )
    ids = service.encode_with(tokenizer.encoder(marked=marked), text)
    service.check_tokens(ids)
    in_reply = opened or (continued and messages[-1].role == "assistant")
    return ChatPrompt(ids, tokenizer.regions.written(text) if tokenizer.regions and in_reply else "", listed)


def characters(value: object) -> int:
    """About how long the text is that a template makes of messages or JSON."""
    if not value:
        return 0
    match value:
        case str():
            return len(value)
        case TextPart():
            return len(value.text) + 1
        case Message():
            thought = value.reasoning_content or value.reasoning
            fields = value.content, value.refusal, value.name, thought, value.tool_calls
            return sum(map(characters, filter(None, fields)))
        case Struct():
            return sum(map(characters, msgspec.structs.astuple(value)))
        case dict():
            return characters([*value, *value.values()])
        case list() | tuple():
            return sum(map(characters, value)) + _FRAME_CHARACTERS * len(value)
    return 0


def text_of(message: Message) -> str:
    content = message.content or message.refusal or ""
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


def _variables(service: Service, options: TemplateOptions) -> dict[str, Any]:
    tokenizer, variables = service.tokenizer, options.chat_template_kwargs or {}
    if options.documents:
        if "documents" not in tokenizer.chat_template:
            raise RequestError("`documents`: This model's chat template has none.", param="documents")
        variables = {"documents": list(options.documents)} | variables
    if effort := options.reasoning_effort:
        if not tokenizer.takes_effort(effort):
            raise RequestError(
                "This model's chat template has no switch for this kind of reasoning.",
                param="reasoning_effort",
            )
        variables = {"reasoning_effort": effort} | tokenizer.thinking_switch(effort != "none") | variables
    return variables


def _history(messages: Sequence[Message], limits: Limits) -> list[dict[str, Any]]:
    history = []
    called: dict[str, str] = {}
    for message in messages:
        role = message.role
        if message.content is None and role != "assistant":
            raise RequestError(f"`content`: A {role} message needs it.", param="content")
        if message.tool_calls and role != "assistant":
            raise RequestError("`tool_calls`: Only an assistant's message has them.", param="tool_calls")
        for call in message.tool_calls:
            called[call.id] = call.function.name
        fields = {
            "role": role,
            "content": text_of(message),
            # Only chat lets a result name its tool, and the ids must not depend on the dialect.
            "name": called.get(message.tool_call_id or "", message.name) if role == "tool" else message.name,
            "reasoning_content": message.reasoning or message.reasoning_content,
            "tool_calls": [_call(call, limits) for call in message.tool_calls] or None,
            "tool_call_id": message.tool_call_id,
        }
        history.append({key: value for key, value in fields.items() if value is not None})
    return history


def _call(call: EarlierCall, limits: Limits) -> dict[str, Any]:
    """Templates take the arguments as an object."""
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        try:
            count_numbers(arguments.encode(), limits)
            arguments = msgspec.json.decode(arguments, type=dict[str, Any])
        except (msgspec.DecodeError, RequestError) as error:
            text = f"`arguments`: Those of a call to `{call.function.name[:128]}` are no JSON object: {error}"
            raise RequestError(text, param="arguments") from None
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.function.name, "arguments": arguments},
    }
