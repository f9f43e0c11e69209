"""JSON over HTTP, with every failure as a RequestError."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

import aiohttp
import msgspec
from aiohttp.http_exceptions import HttpProcessingError
from msgspec import Struct

from logitline.errors import RequestError, StartupError

Shape = TypeVar("Shape")

UNREACHABLE = "unreachable"
SILENCE_SECONDS = 600

_LONGEST_EVENT = 2**22


class _Model(Struct):
    id: str


class _Models(Struct):
    data: list[_Model]


class Client:
    def __init__(self, url: str, session: aiohttp.ClientSession) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._session = session

    async def first_model(self) -> str:
        models = (await self.get("/v1/models", _Models)).data
        if not models:
            raise StartupError(f"{self.url} lists no model: name one with --model")
        return models[0].id

    async def get(self, path: str, shape: type[Shape]) -> Shape:
        async with self._request("GET", path) as response:
            return msgspec.json.decode(await response.read(), type=shape)

    async def post(self, path: str, body: object, shape: type[Shape]) -> Shape:
        async with self._request("POST", path, body) as response:
            return msgspec.json.decode(await response.read(), type=shape)

    async def stream(self, path: str, body: object, shape: type[Shape]) -> AsyncIterator[Shape]:
        """The server-sent events of a reply."""
        async with self._request("POST", path, body) as response:
            async for line in response.content:
                field, _, data = line.partition(b":")
                if field == b"data" and data.strip() != b"[DONE]":
                    yield msgspec.json.decode(data, type=shape)

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, body: object = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        data = None if body is None else msgspec.json.encode(body)
        try:
            async with self._session.request(method, self.url + path, data=data) as response:
                if response.status != 200:
                    text = (await response.read()).decode(errors="replace")
                    error = _error_in(text)
                    detail = error if isinstance(error, dict) else {}
                    code, param = detail.get("code"), detail.get("param")
                    raise RequestError(
                        error_message(error) or str(response.reason),
                        param=param if isinstance(param, str) else None,
                        status=response.status,
                        code=code if isinstance(code, str) else None,
                    )
                yield response
        except aiohttp.InvalidURL:
            raise StartupError(f"{self.url} is not a URL such as http://127.0.0.1:8000") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            text = f"cannot reach {self.url}: {str(error) or 'it timed out'}"
            raise RequestError(text, status=503, code=UNREACHABLE) from None
        except (ValueError, HttpProcessingError) as error:
            raise RequestError(f"the reply from {path} cannot be read: {error}", status=502) from None


@asynccontextmanager
async def connect(
    url: str, api_key: str | None = None, silence: float | None = SILENCE_SECONDS
) -> AsyncIterator[Client]:
    headers = {"Content-Type": "application/json"}
    if api_key:
        headers["Authorization"] = f"Bearer {api_key}"
    async with aiohttp.ClientSession(
        # Some servers close a kept connection without saying so, which would fail the next request.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=silence),
        headers=headers,
        read_bufsize=_LONGEST_EVENT,
    ) as session:
        yield Client(url, session)


def describe(error: RequestError) -> str:
    if error.code == UNREACHABLE:
        return error.message
    hint = " (give the key with --api-key)" if error.status in (401, 403) else ""
    return f"{error.message} [status {error.status}]{hint}"


@contextmanager
def failures_are_fatal() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise StartupError(describe(error)) from None


def error_message(error: Any) -> str:
    """The text of the `error` in a reply, which is an object on most servers."""
    text = str(error.get("message", error) if isinstance(error, dict) else error)[:500]
    return "".join(character if character.isprintable() else " " for character in text).strip()


def _error_in(text: str) -> Any:
    try:
        document = msgspec.json.decode(text)
    except msgspec.DecodeError:
        document = text
    return document.get("error", document) if isinstance(document, dict) else document
