"""POST /v1/chat/completions."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal, TypeVar

from msgspec import Struct

from logitline.core import Service
from logitline.core.formats import Grammar
from logitline.core.reader import Reading
from logitline.core.reply_parts import Reasoning, Text, ToolCall
from logitline.core.request import Delta, Fields
from logitline.core.scores import ScoreTable
from logitline.core.serving import Serving
from logitline.dialects.bodies.idle import Idle
from logitline.dialects.bodies.strict import Count
from logitline.dialects.fields.messages import Effort, Messages, chat_prompt, text_of
from logitline.dialects.fields.tools import FunctionTool, ToolChoice, enforced_calls
from logitline.dialects.openai.body import OpenAIBody
from logitline.dialects.openai.call import OpenAICall
from logitline.dialects.openai.reply import Choice, Reply, alternatives
from logitline.dialects.replies.deferred import listed
from logitline.errors import RequestError
from logitline_protocol.shared import shared

Shape = TypeVar("Shape", bound=Choice)


class ChatBody(OpenAIBody, kw_only=True):
    idle: ClassVar[Idle] = {"stream_reasoning": (True,)}

    messages: Messages
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    add_generation_prompt: bool | None = None
    add_special_tokens: bool = False  # the template writes them
    continue_final_message: bool = False
    echo: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    documents: tuple[dict[str, Any], ...] = ()
    sanitize_control_tokens: bool = True
    tools: tuple[FunctionTool, ...] = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    separate_reasoning: bool | None = None
    include_reasoning: bool = True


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
    refusal: None = None


class NewFunction(Struct):
    name: str
    arguments: str


class NewCall(Struct, omit_defaults=True):
    id: str
    type: Literal["function"]
    function: NewFunction
    index: int | None = None  # in a stream


class Answer(Struct, omit_defaults=True):
    content: str | None  # None beside calls
    refusal: None
    role: Literal["assistant"] | None = None
    # Clients read one or the other.
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[NewCall] | None = None


class ChatChoice(Choice, kw_only=True):
    message: Answer
    logprobs: ChatLogprobs | None


class ChatChunkChoice(Choice, kw_only=True):
    delta: Answer
    logprobs: ChatLogprobs | None


class ChatCall(OpenAICall):
    schema: ClassVar[type] = ChatBody
    reply_schema: ClassVar[Any] = Reply[ChatChoice]
    id_prefix = "chatcmpl-"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatBody) -> None:
        super().__init__(service, body)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("This needs `logprobs: true`.", param="top_logprobs")
        self._chat, tokenizer = body, service.tokenizer
        prompt = chat_prompt(service, body.messages, body)
        self._written = prompt.written
        self._regions = tokenizer.regions if _has_parts(service, body) else None
        self._may_call = bool(body.tools) and body.tool_choice != "none"
        if self._may_call and not (self._regions and self._regions.format.calls_field):
            raise RequestError(
                "This model's way to write a call is not known: give the server a `response_template`.",
                param="tools",
            )
        last = body.messages[-1]
        self._echo = text_of(last) if body.echo and last.role == "assistant" else ""
        self._top = body.top_logprobs if body.logprobs or body.logprob_token_ids else None
        self._opened = False
        self._make_request(
            [tokenizer.with_special_tokens(prompt.ids) if body.add_special_tokens else prompt.ids],
            body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
            self._top,
            body.prompt_logprobs,
            bool(self._echo),
        )
        if self._regions:
            [item] = self.request.items
            tools = prompt.tools if self._may_call else ()
            item.reading = Reading(self._regions, tokenizer.control, item.ids, prompt.written, tools)

    @staticmethod
    def fields(body: Any) -> Fields:
        fields = {
            **OpenAICall.fields(body),
            "prompt": "messages",
            "logprobs": "top_logprobs" if body.top_logprobs else "logprobs",
            "max_new": "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens",
        }
        if body.tools and fields["grammar"] == "response_format" and not body.response_format:
            fields["grammar"] = "tools"
        return fields

    def _grammar(self) -> Grammar | None:
        body, answer = self._chat, super()._grammar()
        calls = enforced_calls(body.tools, body.tool_choice, body.parallel_tool_calls, answer is not None)
        if not (self._regions and (answer or calls)):
            return answer
        kind, source = self._regions.format.grammar(self._written, answer, calls)
        return kind, shared(source)

    def reply(self, deltas: list[Delta], serving: Serving) -> Any:
        reply = self._whole_reply(deltas, serving, self._render)
        reply.prompt_token_ids, reply.prompt_logprobs = self._prompt_extensions(deltas[0])
        return reply

    def chunks(self, deltas: list[Delta], serving: Serving) -> Iterator[object]:
        if not self._opened:
            self._opened = True
            yield from self._role_chunks(deltas[0], serving)
        for delta in deltas:
            choice = self._chat_choice(
                ChatChunkChoice, delta, serving, delta=self._answer(delta), logprobs=self._logprobs(delta)
            )
            yield self._envelope([choice], serving)

    def _render(self, delta: Delta, serving: Serving) -> ChatChoice:
        answer = self._answer(delta)
        answer.role = "assistant"
        if self._echo:
            answer.content = self._echo + (answer.content or "")
        return self._chat_choice(ChatChoice, delta, serving, message=answer, logprobs=self._logprobs(delta))

    def _chat_choice(self, shape: type[Shape], delta: Delta, serving: Serving, /, **content: Any) -> Shape:
        choice = self._choice(shape, delta, serving, **content)
        if delta.finish and delta.finish.calls and choice.finish_reason == "stop":
            choice.finish_reason = "tool_calls"
        return choice

    def _answer(self, delta: Delta) -> Answer:
        if (parts := delta.parts) is None:
            return Answer(delta.text, None)
        answer = Answer("".join(part.text for part in parts if isinstance(part, Text)), None)
        # A stream's pieces must add up to null where the plain reply has it.
        if self._may_call and not answer.content and (delta.finish is None or delta.finish.calls):
            answer.content = None
        if self._chat.include_reasoning:
            thought = "".join(part.text for part in parts if isinstance(part, Reasoning))
            answer.reasoning = answer.reasoning_content = thought or None
        answer.tool_calls = [self._call(part) for part in parts if isinstance(part, ToolCall)] or None
        return answer

    def _call(self, call: ToolCall) -> NewCall:
        function = NewFunction(call.name, call.arguments)
        return NewCall(call.id, "function", function, call.index if self.stream else None)

    def _role_chunks(self, first: Delta, serving: Serving) -> list[Reply[ChatChunkChoice]]:
        """All at once, since the SDK's stream helper numbers choices in the order that it meets them."""
        role = Answer(self._echo or (None if self._may_call else ""), None, "assistant")
        choices = (
            ChatChunkChoice(index=index, delta=role, logprobs=None, finish_reason=None, matched_stop=None)
            for index in range(self._options.n)
        )
        chunks = [self._envelope([choice], serving) for choice in choices]
        chunks[0].prompt_token_ids, chunks[0].prompt_logprobs = self._prompt_extensions(first)
        return chunks

    def _logprobs(self, delta: Delta) -> ChatLogprobs | None:
        if self._top is None:
            return None
        return ChatLogprobs(self._entries(delta.ids, delta.scores, range(len(delta.ids))))

    def _entries(self, ids: Sequence[int], table: ScoreTable, places: range) -> list[TokenLogprob]:
        def entries(some: range) -> list[TokenLogprob]:
            some = places[some.start : some.stop]
            tokens = zip(some, ids[some.start : some.stop], strict=True)
            return [self._entry(token, table, at) for at, token in tokens]

        return listed(len(places), 4 * self.request.width, entries)

    def _entry(self, token: int, table: ScoreTable, at: int) -> TokenLogprob:
        labels, piece = self._labels, self._service.tokenizer.vocabulary.piece
        with_ids = self._options.return_token_ids
        top = [
            Alternative(labels[other], logprob, tuple(piece(other)), other if with_ids else None)
            for other, logprob in alternatives(table, at, self._top or 0, int).items()
        ]
        entry = TokenLogprob(labels[token], table.logprobs[at], tuple(piece(token)), top)
        if with_ids:
            entry.id, entry.rank = token, table.ranks[at]
        return entry


def _has_parts(service: Service, body: ChatBody) -> bool:
    needs = body.tools or not body.include_reasoning
    if body.separate_reasoning is not None:
        if needs and not body.separate_reasoning:
            text = "With `tools` or `include_reasoning: false`, reasoning is always separate."
            raise RequestError(text, param="separate_reasoning")
        return body.separate_reasoning
    if needs or body.reasoning_effort:
        return True
    config = service.config
    if config.separate_reasoning is not None:
        return config.separate_reasoning
    return service.tokenizer.separates_reasoning or config.response_template is not None
