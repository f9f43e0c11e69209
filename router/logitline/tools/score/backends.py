"""The two places where rows can be scored. Both speak the dialect of /generate and raise RequestError."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import msgspec
from msgspec import Struct

from logitline.tools.client import Client, connect

if TYPE_CHECKING:
    from logitline.engine import Engine


class Meta(Struct):
    system_fingerprint: str
    input_token_logprobs: list[tuple[float | None, int, str]]
    input_top_logprobs: list[list[tuple[float, int, str]] | None] = []


class _Generated(Struct):
    meta_info: Meta


class _Tokens(Struct):
    tokens: list[int]


class Backend(Protocol):
    async def tokenize(self, **fields: Any) -> list[int]: ...

    async def generate(self, **fields: Any) -> Meta: ...


class _Remote:
    def __init__(self, client: Client) -> None:
        self._client = client

    async def tokenize(self, **fields: Any) -> list[int]:
        return (await self._client.post("/tokenize", fields, _Tokens)).tokens

    async def generate(self, **fields: Any) -> Meta:
        return (await self._client.post("/generate", fields, _Generated)).meta_info


class _Embedded:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine

    async def tokenize(self, **fields: Any) -> list[int]:
        return await asyncio.to_thread(self._engine.tokenize, **fields)

    async def generate(self, **fields: Any) -> Meta:
        return msgspec.convert(await self._engine.async_generate(**fields), _Generated).meta_info


@asynccontextmanager
async def remote(url: str, api_key: str | None) -> AsyncIterator[Backend]:
    async with connect(url, api_key) as client:
        yield _Remote(client)


@asynccontextmanager
async def embedded(model: str | None, config: Path | None) -> AsyncIterator[Backend]:
    from logitline.engine import Engine

    with Engine(model_path=model, config=config) as engine:
        yield _Embedded(engine)
