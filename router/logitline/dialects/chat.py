"""POST /v1/chat/completions."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from logitline.core import Service
from logitline.core.request import Delta, Fields
from logitline.core.scores import ScoreTable
from logitline.core.serving import Serving
from logitline.dialects.messages import Messages, chat_ids
from logitline.dialects.openai import (
    Choice,
    OpenAIBody,
    OpenAICall,
    Reply,
    alternatives,
    token_usage,
)
from logitline.dialects.parts import listed
from logitline.dialects.sampling import Count
from logitline.errors import RequestError


class ChatBody(OpenAIBody, kw_only=True):
    messages: Messages
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    sanitize_control_tokens: bool = True
    # Without tools, these change nothing.
    tool_choice: Literal["none", "auto"] = "none"
    parallel_tool_calls: bool = True


class Alternative(Struct, omit_defaults=True, gc=False):
    token: str
    logprob: float
    bytes: tuple[int, ...]
    id: int | None = None  # with return_token_ids


class TokenLogprob(Struct, omit_defaults=True):
    token: str
    logprob: float
    bytes: tuple[int, ...]
    top_logprobs: list[Alternative]
    id: int | None = None  # with return_token_ids, as is the rank
    rank: int | None = None


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class Answer(Struct, omit_defaults=True):
    content: str
    role: Literal["assistant"] | None = None


class ChatChoice(Choice, kw_only=True):
    message: Answer
    logprobs: ChatLogprobs | None


class ChatChunkChoice(Choice, kw_only=True):
    delta: Answer
    logprobs: ChatLogprobs | None


class ChatCall(OpenAICall):
    schema = ChatBody
    reply_schema = Reply[ChatChoice]
    id_prefix = "chatcmpl-"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody) -> None:
        super().__init__(service, body)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("This needs `logprobs: true`.", param="top_logprobs")
        prompt = service.prompt_ids(chat_ids(service, body.messages, body))
        self._top = body.top_logprobs if body.logprobs or body.logprob_token_ids else None
        self._opened = False
        self._make_request(
            [prompt],
            body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
            self._top,
            body.prompt_logprobs,
        )

    @staticmethod
    def fields(body: ChatBody) -> Fields:
        return {
            **OpenAICall.fields(body),
            "prompt": "messages",
            "logprobs": "top_logprobs" if body.top_logprobs else "logprobs",
            "max_new": "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens",
        }

    def reply(self, deltas: list[Delta], serving: Serving) -> Reply[ChatChoice]:
        reply = self._envelope(self._each(deltas, self._render), serving, token_usage(serving))
        reply.prompt_token_ids, reply.prompt_logprobs = self._prompt_extensions(deltas[0])
        return reply

    def chunks(self, deltas: list[Delta], serving: Serving) -> Iterator[object]:
        if not self._opened:
            self._opened = True
            yield from self._role_chunks(deltas[0], serving)
        for delta in deltas:
            choice = self._choice(
                ChatChunkChoice, delta, delta=Answer(delta.text), logprobs=self._logprobs(delta)
            )
            yield self._envelope([choice], serving)

    def _render(self, delta: Delta) -> ChatChoice:
        return self._choice(
            ChatChoice, delta, message=Answer(delta.text, "assistant"), logprobs=self._logprobs(delta)
        )

    def _role_chunks(self, first: Delta, serving: Serving) -> list[Reply[ChatChunkChoice]]:
        """All at once, since the SDK's stream helper numbers choices in the order that it meets them."""
        role = Answer("", "assistant")
        choices = (
            ChatChunkChoice(index=index, delta=role, logprobs=None, finish_reason=None, matched_stop=None)
            for index in range(self._options.n)
        )
        chunks = [self._envelope([choice], serving) for choice in choices]
        chunks[0].prompt_token_ids, chunks[0].prompt_logprobs = self._prompt_extensions(first)
        return chunks

    def _logprobs(self, delta: Delta) -> ChatLogprobs | None:
        if (k := self._top) is None:
            return None

        def entries(some: range) -> list[TokenLogprob]:
            tokens = zip(some, delta.ids[some.start : some.stop], strict=True)
            return [self._entry(token, delta.scores, at, k) for at, token in tokens]

        return ChatLogprobs(listed(len(delta.ids), 4 * self.request.width, entries))

    def _entry(self, token: int, table: ScoreTable, at: int, k: int) -> TokenLogprob:
        labels, piece = self._labels, self._service.tokenizer.vocabulary.piece
        with_ids = self._options.return_token_ids
        top = [
            Alternative(labels[other], logprob, tuple(piece(other)), other if with_ids else None)
            for other, logprob in alternatives(table, at, k, int).items()
        ]
        entry = TokenLogprob(labels[token], table.logprobs[at], tuple(piece(token)), top)
        if with_ids:
            entry.id, entry.rank = token, table.ranks[at]
        return entry
