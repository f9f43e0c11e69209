"""Read bodies and write replies within the limits, without keeping other clients waiting."""

import asyncio
from collections.abc import Iterable, Iterator
from typing import TypeVar, cast

import msgspec
from aiohttp import web

from logitline.dialects.bodies.decoding import decode
from logitline.dialects.call import SMALL_BODY, perform
from logitline.errors import RequestError
from logitline.limits import Limits

Schema = TypeVar("Schema")

# A transport makes its writer wait only when it holds more than 64 KiB.
NEVER_BLOCKS = 32 * 1024
_SLICE = 256 * 1024


async def read_body(request: web.Request, limits: Limits) -> bytes:
    _check_size(request.content_length or 0, limits)
    content = request.content
    try:
        body = bytearray(content.read_nowait())
        while not content.at_eof():
            _check_size(len(body), limits)
            async with asyncio.timeout(limits.client_timeout):
                body += await content.readany()
    except TimeoutError:
        raise RequestError("The rest of the body did not come (client_timeout).", status=408) from None
    except (web.RequestPayloadError, ConnectionError):
        raise RequestError("The body is cut short or wrongly framed.") from None
    _check_size(len(body), limits)
    return cast(bytes, body)  # not copied, since it may be large


async def read_json(request: web.Request, schema: type[Schema], limits: Limits) -> Schema:
    body = await read_body(request, limits)
    return await perform(len(body) > SMALL_BODY, decode, body, schema, limits)


async def read_optional(request: web.Request, schema: type[Schema], limits: Limits) -> Schema:
    """For a route whose fields all have defaults."""
    return await read_json(request, schema, limits) if request.body_exists else schema()


def json_response(reply: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(reply), status=status, content_type="application/json")


def slices(parts: Iterable[bytes]) -> Iterator[bytes]:
    """Small parts joined, so that only the last slice is under a quarter of a megabyte."""
    pending: list[bytes] = []
    size = 0
    for part in parts:
        pending.append(part)
        if (size := size + len(part)) >= _SLICE:
            yield b"".join(pending)
            pending, size = [], 0
    if size:
        yield b"".join(pending)


async def write(request: web.Request, response: web.StreamResponse, data: bytes, timeout: float) -> None:
    """Raises ConnectionError if the client has gone, or has read nothing for `timeout` seconds."""
    transport = request.transport
    if transport is None or len(data) + transport.get_write_buffer_size() < NEVER_BLOCKS:
        await response.write(data)
        return
    try:
        for start in range(0, len(data), _SLICE):
            async with asyncio.timeout(timeout):
                await response.write(data[start : start + _SLICE])
            await asyncio.sleep(0)  # a fast reader never makes the write wait
    except TimeoutError:
        transport.abort()
        raise ConnectionResetError("the client stopped reading") from None


def _check_size(size: int, limits: Limits) -> None:
    if size > limits.max_body_bytes:
        raise RequestError(
            f"The body is above the limit of {limits.max_body_bytes} bytes (max_body_bytes).", status=413
        )
