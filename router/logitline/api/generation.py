"""Serve a call of any dialect, as one reply or as a stream of server-sent events."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from aiohttp import web

from logitline.api import wire
from logitline.api.failures import as_request_error, error_reply
from logitline.core import Service
from logitline.core.generation import Generation
from logitline.core.request import Delta
from logitline.dialects.body import decode
from logitline.dialects.call import SMALL_BODY, Call, perform

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
_END = b"data: [DONE]\n\n"


async def serve_call(dialect: type[Call], service: Service, request: web.Request) -> web.StreamResponse:
    call = await _read_call(dialect, service, request)
    timeout = service.config.limits.client_timeout
    with service.start(call.request) as generation:
        if call.stream:
            return await _stream(call, generation, request, timeout)
        deltas = await generation.collect()
    large = call.is_large(deltas)
    data = await perform(large, lambda: wire.encode(call.reply(deltas, generation), large))
    deltas.clear()  # a slow reader then holds only the bytes
    if len(data) < wire.NEVER_BLOCKS:
        return web.Response(body=data, content_type="application/json")
    response = web.StreamResponse(
        headers={"Content-Type": "application/json", "Content-Length": str(len(data))}
    )
    with suppress(ConnectionError):
        await response.prepare(request)
        await wire.write(request, response, data, timeout)
    return response


async def serve_function(
    function: Callable[[Service, Any], object], schema: type, service: Service, request: web.Request
) -> web.Response:
    """For a route that needs no worker."""
    limits = service.config.limits
    body = await wire.read_body(request, limits)
    large = len(body) > SMALL_BODY
    return await perform(large, lambda: wire.json_response(function(service, decode(body, schema, limits))))


async def _read_call(dialect: type[Call], service: Service, request: web.Request) -> Call:
    limits = service.config.limits
    body = await wire.read_body(request, limits)
    large = dialect.multiplies_body or len(body) > SMALL_BODY
    return await perform(large, lambda: dialect.read(service, decode(body, dialect.schema, limits)))


async def _stream(
    call: Call, generation: Generation, request: web.Request, timeout: float
) -> web.StreamResponse:
    response = web.StreamResponse(headers=_STREAM_HEADERS)
    try:
        async for deltas in generation.stream():
            large = call.is_large(deltas)
            frames = await perform(large, _render, call, deltas, generation, large)
            # Until here, a worker's refusal can still be a true 400.
            if not response.prepared:
                await response.prepare(request)
            await wire.write(request, response, frames, timeout)
        last = call.last_chunks(generation)
    except ConnectionError:
        return response
    except Exception as error:
        if not response.prepared:
            raise
        last = [error_reply(as_request_error(error))]
    with suppress(ConnectionError):
        await wire.write(request, response, _frames(last, False) + _END, timeout)
    return response


def _render(call: Call, deltas: list[Delta], generation: Generation, large: bool) -> bytes:
    return _frames(call.chunks(deltas, generation), large)


def _frames(chunks: Sequence[object], large: bool) -> bytes:
    return b"".join([b"data: %b\n\n" % wire.encode(chunk, large) for chunk in chunks])
