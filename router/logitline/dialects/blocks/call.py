"""What /v1/responses and /v1/messages have in common: each is a chat whose one reply is a list of blocks."""

from abc import abstractmethod
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct

from logitline.core import Service
from logitline.core.reply_parts import Part, Text, ToolCall
from logitline.core.request import Delta, Finish
from logitline.core.scores import ScoreTable
from logitline.core.serving import Serving
from logitline.dialects.bodies.strict import Count, Name
from logitline.dialects.fields.messages import CalledFunction, EarlierCall, Message, text_of
from logitline.dialects.fields.sampling import ModeName, Sampling, Seed
from logitline.dialects.openai.chat import ChatBody, ChatCall, TokenLogprob
from logitline.dialects.replies.deferred import json_parts
from logitline.errors import RequestError
from logitline.fleet import Segment
from logitline_protocol.lines import Mode

Event = dict[str, Any]


class ChatFields(Sampling, kw_only=True):
    """These mean what they do in a chat."""

    model: str | None = None
    lora_path: str | None = None
    stream: bool = False
    seed: Seed | None = None
    min_tokens: Count = 0
    top_logprobs: Count = 0
    logprobs_mode: ModeName | None = None
    return_token_ids: bool = False
    return_weight_versions: bool = False
    bad_words: list[str] | None = None
    request_id: Name = ""
    cache_salt: Name = ""
    custom_logit_processor: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    sanitize_control_tokens: bool = True

    def chat(self, **own: Any) -> ChatBody:
        if self.n != 1:
            raise RequestError("This route gives one reply.", param="n")
        same = {name: getattr(self, name) for name in ChatFields.__struct_fields__}
        return ChatBody(**same | own, separate_reasoning=True, return_routed_experts=False)


class Turn:
    """Gathers an assistant's blocks into the one message that a chat has for them."""

    def __init__(self, messages: list[Message]) -> None:
        self._messages = messages

    def think(self, text: str) -> None:
        message = self._message()
        message.reasoning = f"{message.reasoning}\n{text}" if message.reasoning else text

    def say(self, text: str) -> None:
        message = self._message()
        # Text that goes on after a call has brought its own space.
        between = "\n" if message.content and not (message.tool_calls and text[:1].isspace()) else ""
        message.content = text_of(message) + between + text

    def call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        self._message().tool_calls.append(EarlierCall(id=call_id, function=CalledFunction(name, arguments)))

    def _message(self) -> Message:
        if not self._messages or self._messages[-1].role != "assistant":
            self._messages.append(Message(role="assistant"))
        return self._messages[-1]


class Block(Struct):
    index: int
    part: Part  # the first; the others only add text
    texts: list[str]
    start: int  # these two count tokens
    end: int

    @property
    def text(self) -> str:
        return "".join(self.texts)


class Provenance(Struct, kw_only=True, omit_defaults=True):
    system_fingerprint: str
    weight_version: str
    seed: int
    logprobs_mode: Mode
    prompt_token_ids: list[int] | None = None
    token_ids: list[int] | None = None
    weight_versions: list[Segment] | None = None


class BlockCall(ChatCall):
    farewell = b""

    def __init__(self, service: Service, chat: ChatBody) -> None:
        super().__init__(service, chat)
        self._blocks: list[Block] = []
        self._ids, self._scores = array("i"), ScoreTable()
        self._finish: Finish | None = None

    @abstractmethod
    def _whole(self, serving: Serving) -> Any:
        """The reply so far."""

    @abstractmethod
    def _first_events(self, serving: Serving) -> Iterable[Event]: ...

    @abstractmethod
    def _open(self, block: Block) -> Iterable[Event]: ...

    @abstractmethod
    def _grow(self, block: Block, text: str, tokens: range) -> Iterable[Event]: ...

    @abstractmethod
    def _close(self, block: Block) -> Iterable[Event]: ...

    @abstractmethod
    def _last_events(self, serving: Serving) -> Iterable[Event]: ...

    def reply(self, deltas: list[Delta], serving: Serving) -> Any:
        for _ in self._steps(deltas[0]):
            pass
        return self._whole(serving)

    def chunks(self, deltas: list[Delta], serving: Serving) -> Iterator[object]:
        if not self._opened:
            self._opened = True
            yield from self._first_events(serving)
        for step, block, text, tokens in self._steps(deltas[0]):
            if step == "grow":
                yield from self._grow(block, text, tokens)
            else:
                yield from self._open(block) if step == "open" else self._close(block)
        if self._finish:
            yield from self._last_events(serving)

    def last_chunks(self, serving: Serving) -> Sequence[object]:
        return ()

    def frames(self, chunks: Iterable[Any]) -> Iterator[bytes]:
        for event in chunks:
            yield b"event: %b\ndata: " % event["type"].encode()
            yield from json_parts(event)
            yield b"\n\n"

    def failure(self, error: dict[str, Any]) -> object:
        return {"type": "error", "error": error}

    def _steps(self, delta: Delta) -> Iterator[tuple[Literal["open", "grow", "close"], Block, str, range]]:
        """Every token is in one block. Those without text go with the next block, or else the last."""
        self._ids.extend(delta.ids)
        self._scores.extend(delta.scores)
        blocks, count = self._blocks, len(self._ids)
        parts = [Text(count, delta.text)] if delta.parts is None else delta.parts
        for part in parts:
            text = part.arguments if isinstance(part, ToolCall) else part.text
            if isinstance(part, ToolCall) or not blocks or type(blocks[-1].part) is not type(part):
                if not text:
                    continue
                yield from self._next_block(part)
            yield self._grown(text, part.end)
        if delta.finish:
            self._finish = delta.finish
            if not blocks:
                yield from self._next_block(Text(0, ""))
            if blocks[-1].end < count:
                yield self._grown("", count)
            yield "close", blocks[-1], "", range(0)

    def _next_block(self, part: Part) -> Iterator[tuple[Literal["open", "close"], Block, str, range]]:
        blocks = self._blocks
        if blocks:
            yield "close", blocks[-1], "", range(0)
        start = blocks[-1].end if blocks else 0
        blocks.append(Block(len(blocks), part, [], start, start))
        yield "open", blocks[-1], "", range(0)

    def _grown(self, text: str, end: int) -> tuple[Literal["grow"], Block, str, range]:
        block = self._blocks[-1]
        tokens, block.end = range(block.end, end), end
        block.texts.append(text)
        return "grow", block, text, tokens

    def _token_logprobs(self, tokens: range) -> list[TokenLogprob] | None:
        return None if self._top is None else self._entries(self._ids, self._scores, tokens)

    def _provenance(self, serving: Serving) -> dict[str, Any]:
        with_ids = self._options.return_token_ids and self._finish
        return {
            "system_fingerprint": serving.fingerprint,
            "weight_version": serving.weight_version,
            "seed": self._seed,
            "logprobs_mode": self._mode,
            "prompt_token_ids": list(self.request.items[0].ids) if with_ids else None,
            "token_ids": list(self._ids) if with_ids else None,
            "weight_versions": self._versions(0, serving) if self._finish else None,
        }
