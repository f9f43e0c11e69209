"""Read bodies and write replies within the limits, without keeping other clients waiting."""

import asyncio
from typing import TypeVar

import msgspec
from aiohttp import web
from msgspec import Raw, Struct

from logitline.dialects.body import decode
from logitline.dialects.call import SMALL_BODY, perform
from logitline.errors import RequestError
from logitline.limits import Limits

Schema = TypeVar("Schema")

# A transport makes its writer wait only when it holds more than 64 KiB.
NEVER_BLOCKS = 32 * 1024
_SLICE = 256 * 1024
_PARTS = 64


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
    return bytes(body)


async def read_json(request: web.Request, schema: type[Schema], limits: Limits) -> Schema:
    body = await read_body(request, limits)
    return await perform(len(body) > SMALL_BODY, decode, body, schema, limits)


def json_response(reply: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(reply), status=status, content_type="application/json")


def encode(reply: object, large: bool) -> bytes:
    return _encode_in_parts(reply) if large else msgspec.json.encode(reply)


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


def _encode_in_parts(value: object) -> bytes:
    """The same bytes as one call of the encoder, which would hold the interpreter lock throughout."""
    if isinstance(value, Struct):
        fields = msgspec.structs.asdict(value).items()
        nested = {
            name: Raw(_encode_in_parts(part)) for name, part in fields if isinstance(part, Struct | list)
        }
        return msgspec.json.encode(msgspec.structs.replace(value, **nested))
    if not (isinstance(value, list) and value and isinstance(value[-1], Struct | list | dict)):
        return msgspec.json.encode(value)
    if len(value) <= _PARTS:
        return b"[%b]" % b",".join([_encode_in_parts(part) for part in value])
    size = len(value) // _PARTS
    slices = (value[start : start + size] for start in range(0, len(value), size))
    return b"[%b]" % b",".join([msgspec.json.encode(part)[1:-1] for part in slices])
