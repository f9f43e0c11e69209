"""POST /v1/responses, without stored state."""

from collections.abc import Iterator
from itertools import count
from typing import Any, Literal

from msgspec import Struct

from logitline.core import Service
from logitline.core.reply_parts import Reasoning, Text, ToolCall
from logitline.core.request import Fields
from logitline.core.serving import Serving
from logitline.dialects.blocks.call import Block, BlockCall, Event, Provenance
from logitline.dialects.blocks.responses_body import FlatTool, ReasoningOptions, ResponsesBody, TextOptions
from logitline.dialects.fields.sampling import SAMPLING_FIELDS
from logitline.dialects.fields.structured import TextFormat
from logitline.dialects.openai.chat import TokenLogprob

Status = Literal["in_progress", "completed", "incomplete", "cancelled"]

_STATUS: dict[str, Status] = {"stop": "completed", "length": "incomplete", "abort": "cancelled"}
_CHANNELS = {Text: "output_text", Reasoning: "reasoning_text", ToolCall: "function_call_arguments"}


class AnswerText(Struct, tag="output_text"):
    text: str
    logprobs: list[TokenLogprob]
    annotations: tuple[()] = ()


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class OutputItem(Struct, omit_defaults=True):
    id: str
    status: Status


class MessageItem(OutputItem, tag="message"):
    role: Literal["assistant"]
    content: list[AnswerText]


class ReasoningItem(OutputItem, tag="reasoning"):
    summary: tuple[()]
    content: list[ReasoningText]
    logprobs: list[TokenLogprob] | None = None


class CallItem(OutputItem, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    logprobs: list[TokenLogprob] | None = None


class InputDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int


class OutputDetails(Struct):
    reasoning_tokens: int


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: InputDetails
    output_tokens: int
    output_tokens_details: OutputDetails
    total_tokens: int


class Response(Provenance, kw_only=True, tag_field="object", tag="response"):
    id: str
    created_at: int
    model: str
    status: Status
    incomplete_details: dict[str, str] | None
    error: None
    output: list[MessageItem | ReasoningItem | CallItem]
    usage: ResponseUsage | None
    store: bool
    # As in the request.
    instructions: str | None
    max_output_tokens: int | None
    temperature: float
    top_p: float
    tools: tuple[FlatTool, ...]
    tool_choice: Any
    parallel_tool_calls: bool
    text: TextOptions
    reasoning: ReasoningOptions | None
    metadata: dict[str, Any]


def response_usage(serving: Serving) -> ResponseUsage:
    usage = serving.usage()
    read = InputDetails(usage.cached, usage.prompt - usage.cached)
    return ResponseUsage(
        usage.prompt, read, usage.completion, OutputDetails(usage.reasoning), usage.prompt + usage.completion
    )


class ResponsesCall(BlockCall):
    schema = ResponsesBody
    reply_schema = Response
    id_prefix = "resp_"

    def __init__(self, service: Service, body: ResponsesBody) -> None:
        super().__init__(service, body.as_chat())
        self._body = body
        self._numbers = count()

    @staticmethod
    def fields(body: Any) -> Fields:
        grammar = "tools" if body.tools and not getattr(body, "text", None) else "text.format"
        return {
            **SAMPLING_FIELDS,
            **dict.fromkeys(("prompt", "messages", "arguments"), "input"),
            "grammar": grammar,
            "logprobs": "top_logprobs" if body.top_logprobs else "include",
            "max_new": "max_output_tokens",
            "reasoning_effort": "reasoning.effort",
        }

    def failure(self, error: dict[str, Any]) -> object:
        """The SDK raises for `error`, and the documented event has the same beside it."""
        return error | self._event("error", error=error)

    def _whole(self, serving: Serving) -> Response:
        body, status = self._body, _STATUS[self._finish.reason] if self._finish else "in_progress"
        return Response(
            id=self._id,
            created_at=self._created,
            model=self._model,
            status=status,
            incomplete_details={"reason": "max_output_tokens"} if status == "incomplete" else None,
            error=None,
            output=[self._item(block) for block in self._blocks],
            usage=response_usage(serving) if self._finish else None,
            store=False,
            instructions=body.instructions,
            max_output_tokens=body.max_output_tokens,
            temperature=self.request.items[0].params.temperature,
            top_p=self.request.items[0].params.top_p,
            tools=body.tools,
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
            text=body.text if body.text and body.text.format else TextOptions(format=TextFormat()),
            reasoning=body.reasoning,
            metadata=body.metadata or {},
            **self._provenance(serving),
        )

    def _item(self, block: Block, done: bool = True) -> MessageItem | ReasoningItem | CallItem:
        part, name = block.part, self._item_id(block)
        status: Status = "completed" if done else "in_progress"
        logprobs = self._token_logprobs(range(block.start, block.end)) if done else None
        if isinstance(part, ToolCall):
            return CallItem(name, status, part.id, part.name, block.text, logprobs)
        if self._finish and self._finish.reason != "stop" and done and block is self._blocks[-1]:
            status = "incomplete"
        if isinstance(part, Reasoning):
            return ReasoningItem(name, status, (), [ReasoningText(block.text)] * done, logprobs)
        return MessageItem(name, status, "assistant", [AnswerText(block.text, logprobs or [])] * done)

    def _item_id(self, block: Block) -> str:
        prefix = {Text: "msg", Reasoning: "rs", ToolCall: "fc"}[type(block.part)]
        return f"{prefix}_{self._id.removeprefix(self.id_prefix)}_{block.index}"

    def _first_events(self, serving: Serving) -> Iterator[Event]:
        yield self._event("response.created", response=self._whole(serving))
        yield self._event("response.in_progress", response=self._whole(serving))

    def _open(self, block: Block) -> Iterator[Event]:
        item = self._item(block, done=False)
        yield self._event("response.output_item.added", output_index=block.index, item=item)
        if not isinstance(item, CallItem):
            part = AnswerText("", []) if isinstance(item, MessageItem) else ReasoningText("")
            yield self._within(block, "content_part.added", part=part)

    def _grow(self, block: Block, text: str, tokens: range) -> Iterator[Event]:
        logprobs = self._token_logprobs(tokens) or []
        if text or logprobs:
            yield self._within(block, f"{_CHANNELS[type(block.part)]}.delta", delta=text, logprobs=logprobs)

    def _close(self, block: Block) -> Iterator[Event]:
        # Each event makes the item anew, since a long list in it can be written only once.
        item, done = self._item(block), f"{_CHANNELS[type(block.part)]}.done"
        if isinstance(item, CallItem):
            yield self._within(block, done, name=item.name, arguments=item.arguments)
        else:
            logprobs = self._token_logprobs(range(block.start, block.end)) or []
            yield self._within(block, done, text=block.text, logprobs=logprobs)
            yield self._within(block, "content_part.done", part=item.content[0])
        yield self._event("response.output_item.done", output_index=block.index, item=self._item(block))

    def _last_events(self, serving: Serving) -> Iterator[Event]:
        response = self._whole(serving)
        end = "completed" if response.status == "completed" else "incomplete"
        yield self._event(f"response.{end}", response=response)

    def _within(self, block: Block, name: str, /, **fields: Any) -> Event:
        if not isinstance(block.part, ToolCall):
            fields["content_index"] = 0
        return self._event(
            f"response.{name}", item_id=self._item_id(block), output_index=block.index, **fields
        )

    def _event(self, name: str, /, **fields: Any) -> Event:
        return {"type": name, "sequence_number": next(self._numbers), **fields}
