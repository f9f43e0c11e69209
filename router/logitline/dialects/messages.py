"""Chat messages, and the ids that the model's template makes of them."""

from typing import Annotated, Any, Literal, Protocol

from msgspec import Meta

from logitline.core import Service
from logitline.dialects.sampling import Strict
from logitline.errors import RequestError

_FRAME_CHARACTERS = 16  # what a message or a value counts for even when it is empty


class TextPart(Strict, tag="text"):
    text: str


class Message(Strict, kw_only=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: tuple[Any, ...] = ()
    # These change nothing. The SDK's own messages, sent back as history, have the last two.
    type: Any = None
    annotations: Any = None
    parsed: Any = None


Messages = Annotated[list[Message], Meta(min_length=1)]


class TemplateOptions(Protocol):
    add_generation_prompt: bool | None
    continue_final_message: bool
    chat_template_kwargs: dict[str, Any] | None

    @property
    def sanitize_control_tokens(self) -> bool | None:
        """None is true."""


def chat_ids(service: Service, messages: list[Message], options: TemplateOptions) -> list[int]:
    """They have their special tokens already."""
    if options.continue_final_message and options.add_generation_prompt:
        raise RequestError(
            "`continue_final_message` cannot be combined with `add_generation_prompt`.",
            param="continue_final_message",
        )
    # Rendering copies everything several times, so what cannot fit is refused before that.
    service.check_characters(characters(messages) + characters(options.chat_template_kwargs))
    tokenizer, marked = service.tokenizer, options.sanitize_control_tokens is not False
    text = tokenizer.render_chat(
        [_for_template(message) for message in messages],
        add_generation_prompt=options.add_generation_prompt is not False
        and not options.continue_final_message,
        continue_final_message=options.continue_final_message,
        variables=options.chat_template_kwargs,
        marked=marked,
    )
    ids = service.encode_with(tokenizer.encoder(marked=marked), text)
    service.check_tokens(ids)
    return ids


def characters(value: object) -> int:
    """About how long the text is that a template makes of messages or JSON."""
    match value:
        case str():
            return len(value)
        case TextPart():
            return len(value.text) + 1
        case Message():
            return sum(map(characters, (value.content, value.name, value.reasoning_content)))
        case dict():
            return characters([*value, *value.values()])
        case list():
            return sum(map(characters, value)) + _FRAME_CHARACTERS * len(value)
    return 0


def _for_template(message: Message) -> dict[str, str]:
    if message.tool_calls:
        raise RequestError("`tool_calls`: Tool calls are not supported.", param="tool_calls")
    if message.content is None and message.role != "assistant":
        raise RequestError(f"`content`: A {message.role} message needs it.", param="content")
    content = message.content or ""
    fields = {
        "role": message.role,
        "content": content if isinstance(content, str) else "\n".join(part.text for part in content),
        "name": message.name,
        "reasoning_content": message.reasoning_content,
    }
    return {key: value for key, value in fields.items() if value is not None}
