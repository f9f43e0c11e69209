"""Serve a call of any dialect, as one reply or as a stream of server-sent events."""

import re
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Any

from aiohttp import web
from msgspec.structs import asdict

from logitline.api import wire
from logitline.api.failures import as_request_error, error_reply
from logitline.core import Service
from logitline.core.serving import Serving
from logitline.dialects.bodies.decoding import decode
from logitline.dialects.call import SMALL_BODY, Call, perform
from logitline.dialects.replies.deferred import json_parts

_HEADER_NAME = re.compile("[ -~]{1,512}")
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


async def serve_call(dialect: type[Call], service: Service, request: web.Request) -> web.StreamResponse:
    call = await _read_call(dialect, service, request)
    timeout = service.config.limits.client_timeout
    with service.start(call.request) as serving:
        if call.stream:
            return await _stream(call, serving, request, timeout)
        deltas = await serving.collect()
    slices = wire.slices(json_parts(call.reply(deltas, serving)))
    first = next(slices)
    if len(first) < wire.NEVER_BLOCKS:
        return web.Response(body=first, content_type="application/json")
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    try:
        await response.prepare(request)
        for data in chain([first], slices):
            await wire.write(request, response, data, timeout)
    except Exception as error:
        if not isinstance(error, ConnectionError):
            as_request_error(error)
        # The status has gone out, so only a broken connection can say that the reply is not whole.
        if request.transport is not None:
            request.transport.abort()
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
    name = request.headers.get("X-Request-Id")
    return await perform(
        large, lambda: dialect.read(service, _named(decode(body, dialect.schema, limits), name))
    )


def _named(body: Any, name: str | None) -> Any:
    """Proxies add this header unasked, so one that cannot serve as a name is no fault."""
    is_unnamed = name and getattr(body, "request_id", None) == "" and not getattr(body, "rid", "")
    if is_unnamed and _HEADER_NAME.fullmatch(name or ""):
        body.request_id = name
    return body


async def _stream(call: Call, serving: Serving, request: web.Request, timeout: float) -> web.StreamResponse:
    response = web.StreamResponse(headers=_STREAM_HEADERS)
    try:
        async for deltas in serving.stream():
            for data in wire.slices(call.frames(call.chunks(deltas, serving))):
                # Until here, a worker's refusal can still be a true 400.
                if not response.prepared:
                    await response.prepare(request)
                await wire.write(request, response, data, timeout)
        last = call.last_chunks(serving)
    except ConnectionError:
        return response
    except Exception as error:
        if not response.prepared:
            raise
        last = [call.failure(asdict(error_reply(as_request_error(error)).error))]
    with suppress(ConnectionError):
        await wire.write(request, response, b"".join([*call.frames(last), call.farewell]), timeout)
    return response
