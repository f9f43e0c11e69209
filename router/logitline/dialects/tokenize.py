"""POST /tokenize, POST /detokenize and Engine.tokenize."""

from typing import Any, ClassVar

from msgspec import Struct

from logitline.core import Service
from logitline.core.assemble import Assembler
from logitline.core.reader import Reading
from logitline.core.reply_parts import Part, Text
from logitline.core.request import Item, Request, in_dialect
from logitline.core.validate import context_exceeded
from logitline.dialects.bodies.idle import DETOKENIZE, TOKENIZE, Idle
from logitline.dialects.bodies.strict import Strict
from logitline.dialects.fields.messages import Effort, Messages, chat_prompt
from logitline.dialects.fields.tools import FunctionTool
from logitline.errors import RequestError
from logitline_protocol.lines import Done, Params, Token

_MODEL_FIELDS = ("model", "lora_path")


class _ChatFields(Strict, kw_only=True):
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


class TokenizeBody(_ChatFields, kw_only=True):
    idle: ClassVar[Idle] = TOKENIZE

    prompt: str | None = None
    add_special_tokens: bool = True  # a chat's come from its template


class Tokenized(Struct):
    tokens: list[int]
    count: int
    max_model_len: int


class DetokenizeBody(_ChatFields, kw_only=True):
    idle: ClassVar[Idle] = DETOKENIZE

    tokens: list[int]


class Detokenized(Struct, omit_defaults=True):
    prompt: str
    parts: list[Part] | None = None  # with `messages`


def tokenize(service: Service, body: TokenizeBody) -> Tokenized:
    service.models.choose(body.model, body.lora_path)
    if body.messages is None and body.prompt is not None:
        _check_no_chat(body, "tools", "documents", "reasoning_effort")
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
        text = service.decode(body.tokens)
    except RequestError as error:
        raise in_dialect(error, {}) from None
    if body.messages is None:
        _check_no_chat(body, *(name for name in _ChatFields.__struct_fields__ if name not in _MODEL_FIELDS))
        return Detokenized(text)
    return Detokenized(text, _parts(service, body.messages, body))


def _check_no_chat(body: _ChatFields, *fields: str) -> None:
    for field in fields:
        if getattr(body, field):
            raise RequestError(f"`{field}` needs `messages`.", param=field)


def _parts(service: Service, messages: Messages, body: DetokenizeBody) -> list[Part]:
    """The tokens go the way that an engine's would, so they read as they do in a chat's reply."""
    tokenizer, tokens, context = service.tokenizer, body.tokens, service.declared.ctx
    if len(tokens) > context:
        raise in_dialect(
            context_exceeded(context, f"the reply has {len(tokens)} tokens"), {"prompt": "tokens"}
        )
    prompt, ends = chat_prompt(service, messages, body), service.end_ids()
    if not set(ends).isdisjoint(tokens[:-1]):
        raise RequestError("`tokens`: Only the last may end the reply.", param="tokens")
    item = Item(prompt.ids, len(tokens), Params(stop_ids=ends))
    if tokenizer.regions:
        item.reading = Reading(tokenizer.regions, tokenizer.control, prompt.ids, prompt.written, prompt.tools)
    assembler = Assembler(Request([item], [], {}, 0, open_ended=False), tokenizer.vocabulary)
    assembler.feed([*(Token(0, index, token) for index, token in enumerate(tokens)), Done(0, "length")])
    [reply] = assembler.take()
    parts = reply.parts or [Text(0, reply.text)]
    parts[-1].end = len(tokens)
    return parts
