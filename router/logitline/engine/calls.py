"""Run the dialects on Python values instead of HTTP bodies."""

import asyncio
import json
import os
import sys
from collections.abc import AsyncGenerator, Callable
from typing import Any

import msgspec

from logitline.core import Service
from logitline.core.request import in_dialect
from logitline.dialects.blocks.anthropic import MessagesCall
from logitline.dialects.blocks.responses import ResponsesCall
from logitline.dialects.bodies.decoding import decode
from logitline.dialects.call import Call
from logitline.dialects.labels.decisions import DecisionCall
from logitline.dialects.labels.score import ScoreCall
from logitline.dialects.openai.chat import ChatCall
from logitline.dialects.openai.completions import CompletionCall
from logitline.dialects.openai.tokens import TokensCall
from logitline.dialects.replies.deferred import json_parts, to_builtins
from logitline.dialects.sglang.generate import GenerateCall
from logitline.dialects.sglang.generate_body import GenerateBody
from logitline.errors import RequestError

DIALECTS: dict[str, type[Call]] = {
    "/v1/completions": CompletionCall,
    "/v1/chat/completions": ChatCall,
    "/v1/responses": ResponsesCall,
    "/v1/messages": MessagesCall,
    "/generate": GenerateCall,
    "/inference/v1/generate": TokensCall,
    "/v1/score": ScoreCall,
    "/v1/decisions": DecisionCall,
}

# Prompts of one batch that are in the fleet at a time: enough to fill it, and within its queue's bounds.
_WINDOW_REQUESTS = 512
_WINDOW_SHARE = 4  # and at most this fraction of them


def read_body(service: Service, schema: type[Any], fields: dict[str, Any]) -> Any:
    """Through JSON, so that the rules and messages are those of the HTTP routes."""
    try:
        text = json.dumps(fields, default=_plain)
    except (TypeError, ValueError) as error:
        raise RequestError(f"The arguments must be JSON values: {error}.") from None
    unbounded = dict.fromkeys(("max_json_items", "max_json_numbers"), sys.maxsize)
    return decode(text.encode(), schema, msgspec.structs.replace(service.config.limits, **unbounded))


def split_generate(service: Service, body: GenerateBody) -> list[GenerateCall]:
    """One call for each prompt, so that a batch may have any size. All are checked before any runs."""
    try:
        singles = body.split()
    except RequestError as error:
        raise in_dialect(error, body.fields()) from None
    return [GenerateCall.read(service, single) for single in singles]


async def complete(service: Service, call: Call) -> Any:
    return to_builtins(await _reply(service, call))


async def complete_as_json(service: Service, call: Call) -> bytes:
    return b"".join(json_parts(await _reply(service, call)))


async def complete_all(service: Service, calls: list[GenerateCall], advance: Callable[[], None]) -> list[Any]:
    """The results in order, with the samples of each prompt flattened."""
    results: list[Any] = [None] * len(calls)
    waiting = enumerate(calls)

    async def work() -> None:
        for index, call in waiting:
            result = await complete(service, call)
            results[index] = result if call.listed else [result]
            advance()

    workers = [asyncio.ensure_future(work()) for _ in range(_window(service, calls))]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
    return [sample for result in results for sample in result]


async def stream(service: Service, call: Call) -> AsyncGenerator[list[Any], None]:
    with service.start(call.request) as serving:
        async for deltas in serving.stream():
            # An empty list would end the stream.
            if chunks := [to_builtins(chunk) for chunk in call.chunks(deltas, serving)]:
                yield chunks
        if last := call.last_chunks(serving):
            yield [to_builtins(chunk) for chunk in last]


async def _reply(service: Service, call: Call) -> Any:
    with service.start(call.request) as serving:
        deltas = await serving.collect()
    return call.reply(deltas, serving)


def _window(service: Service, calls: list[GenerateCall]) -> int:
    bounds = service.config.fleet
    largest = max(sum(len(begin.ids) + begin.max_new for begin in call.request.begins) for call in calls)
    room = min(bounds.max_queued_requests, bounds.max_queued_tokens // largest) // _WINDOW_SHARE
    return max(min(len(calls), _WINDOW_REQUESTS, room), 1)


def _plain(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # numpy and torch
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is not one")
