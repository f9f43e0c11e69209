"""POST /tokenize, POST /detokenize and Engine.tokenize."""

from typing import Any, ClassVar

from msgspec import Struct

from logitline.core import Service
from logitline.core.request import in_dialect
from logitline.dialects.idle import DETOKENIZE, TOKENIZE, Idle
from logitline.dialects.messages import Effort, Messages, chat_prompt
from logitline.dialects.sampling import Strict
from logitline.dialects.tools import FunctionTool
from logitline.errors import RequestError


class TokenizeBody(Strict, kw_only=True):
    idle: ClassVar[Idle] = TOKENIZE

    prompt: str | None = None
    add_special_tokens: bool = True  # a chat's come from its template
    messages: Messages | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    tools: tuple[FunctionTool, ...] = ()
    documents: tuple[dict[str, Any], ...] = ()
    reasoning_effort: Effort | None = None
    sanitize_control_tokens: bool | None = None  # by default true for messages
    model: str | None = None
    lora_path: str | None = None


class Tokenized(Struct):
    tokens: list[int]
    count: int
    max_model_len: int


class DetokenizeBody(Strict, kw_only=True):
    idle: ClassVar[Idle] = DETOKENIZE

    tokens: list[int]
    model: str | None = None
    lora_path: str | None = None


class Detokenized(Struct):
    prompt: str


def tokenize(service: Service, body: TokenizeBody) -> Tokenized:
    service.models.choose(body.model, body.lora_path)
    if body.messages is None and body.prompt is not None:
        for field in "tools", "documents", "reasoning_effort":
            if getattr(body, field):
                raise RequestError(f"`{field}` needs `messages`.", param=field)
        if body.sanitize_control_tokens:
            text = "`sanitize_control_tokens` needs `messages`: a `prompt` keeps its control tokens."
            raise RequestError(text, param="sanitize_control_tokens")
        tokens = service.encode(body.prompt, body.add_special_tokens)
    elif body.messages is not None and body.prompt is None:
        tokens = chat_prompt(service, body.messages, body).ids
    else:
        raise RequestError("Give either `prompt` or `messages`.", param="prompt")
    return Tokenized(tokens, len(tokens), service.declared.ctx)


def detokenize(service: Service, body: DetokenizeBody) -> Detokenized:
    service.models.choose(body.model, body.lora_path)
    try:
        return Detokenized(service.decode(body.tokens))
    except RequestError as error:
        raise in_dialect(error, {}) from None
