"""POST /v1/messages and /v1/messages/count_tokens, in Anthropic's dialect."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Raw, Struct

from logitline.core import Service
from logitline.core.reply_parts import Reasoning, Text, ToolCall
from logitline.core.request import Fields, in_dialect
from logitline.core.serving import Serving
from logitline.dialects.blocks.anthropic_body import MessagesBody
from logitline.dialects.blocks.call import Block, BlockCall, Event, Provenance
from logitline.dialects.fields.messages import chat_prompt
from logitline.dialects.fields.sampling import SAMPLING_FIELDS
from logitline.dialects.openai.chat import ChatBody, TokenLogprob
from logitline.errors import RequestError

StopReason = Literal["end_turn", "stop_sequence", "tool_use", "max_tokens", "abort"]

_SIGNATURE = "unsigned"  # clients drop a block of reasoning that has none
_AT_THE_END = ("logprobs", "prompt_token_ids", "token_ids", "weight_versions")
_DELTAS = {
    Text: ("text_delta", "text"),
    Reasoning: ("thinking_delta", "thinking"),
    ToolCall: ("input_json_delta", "partial_json"),
}


class Said(Struct, tag="text"):
    text: str


class Thought(Struct, tag="thinking"):
    thinking: str
    signature: str


class ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: Any


class MessageUsage(Struct):
    input_tokens: int  # cached ones included
    output_tokens: int


class MessageReply(Provenance, kw_only=True, tag="message"):
    id: str
    role: Literal["assistant"]
    model: str
    content: list[Said | Thought | ToolUse]
    stop_reason: StopReason | None
    stop_sequence: str | None
    usage: MessageUsage
    logprobs: list[TokenLogprob] | None = None


class TokenCount(Struct):
    input_tokens: int


def count_tokens(service: Service, body: MessagesBody) -> TokenCount:
    try:
        service.models.choose(body.model, body.lora_path)
        chat = _chat(service, body)
        return TokenCount(len(chat_prompt(service, chat.messages, chat).ids))
    except RequestError as error:
        raise in_dialect(error, MessagesCall.fields(body)) from None


def _chat(service: Service, body: MessagesBody) -> ChatBody:
    return body.as_chat(service.tokenizer.takes_effort("high"))


class MessagesCall(BlockCall):
    schema = MessagesBody
    reply_schema = MessageReply
    id_prefix = "msg_"

    def __init__(self, service: Service, body: MessagesBody) -> None:
        super().__init__(service, _chat(service, body))

    @staticmethod
    def fields(body: Any) -> Fields:
        grammar = (
            "tools" if body.tools and not getattr(body, "output_config", None) else "output_config.format"
        )
        return {
            **SAMPLING_FIELDS,
            "grammar": grammar,
            "prompt": "messages",
            "logprobs": "top_logprobs" if body.top_logprobs else "logprobs",
            "max_new": "max_tokens",
            "stops": "stop_sequences",
            "reasoning_effort": "thinking" if getattr(body, "thinking", None) else "output_config.effort",
        }

    def _whole(self, serving: Serving) -> MessageReply:
        finish = self._finish
        return MessageReply(
            id=self._id,
            role="assistant",
            model=self._model,
            content=[_content(block, block.text) for block in self._blocks],
            stop_reason=self._why_it_ended(),
            stop_sequence=finish.matched if finish and isinstance(finish.matched, str) else None,
            usage=MessageUsage(len(self.request.items[0].ids), len(self._ids)),
            logprobs=self._token_logprobs(range(len(self._ids))) if finish else None,
            **self._provenance(serving),
        )

    def _why_it_ended(self) -> StopReason | None:
        if (finish := self._finish) is None:
            return None
        if finish.reason != "stop":
            return "max_tokens" if finish.reason == "length" else "abort"
        if isinstance(finish.matched, str):
            return "stop_sequence"
        return "tool_use" if finish.calls else "end_turn"

    def _first_events(self, serving: Serving) -> Iterator[Event]:
        yield {"type": "message_start", "message": self._whole(serving)}

    def _open(self, block: Block) -> Iterator[Event]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block, "")}

    def _grow(self, block: Block, text: str, tokens: range) -> Iterator[Event]:
        if text:
            yield _delta(block, *_DELTAS[type(block.part)], text)

    def _close(self, block: Block) -> Iterator[Event]:
        if isinstance(block.part, Reasoning):
            yield _delta(block, "signature_delta", "signature", _SIGNATURE)
        yield {"type": "content_block_stop", "index": block.index}

    def _last_events(self, serving: Serving) -> Iterator[Event]:
        whole = self._whole(serving)
        numbers = {name: getattr(whole, name) for name in _AT_THE_END}
        delta = {"stop_reason": whole.stop_reason, "stop_sequence": whole.stop_sequence}
        delta |= {name: value for name, value in numbers.items() if value is not None}
        yield {"type": "message_delta", "delta": delta, "usage": whole.usage}
        yield {"type": "message_stop"}


def _content(block: Block, text: str) -> Said | Thought | ToolUse:
    part = block.part
    if isinstance(part, ToolCall):
        return ToolUse(part.id, part.name, Raw(text or "{}"))
    return Thought(text, text and _SIGNATURE) if isinstance(part, Reasoning) else Said(text)


def _delta(block: Block, kind: str, key: str, text: str) -> Event:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}
