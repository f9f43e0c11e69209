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
    def __init__(self, client: Client, adapter: str | None) -> None:
        self._client = client
        self._choice = {"lora_path": adapter} if adapter else {}

    async def tokenize(self, **fields: Any) -> list[int]:
        return (await self._client.post("/tokenize", fields, _Tokens)).tokens

    async def generate(self, **fields: Any) -> Meta:
        return (await self._client.post("/generate", fields | self._choice, _Generated)).meta_info


class _Embedded:
    def __init__(self, engine: "Engine", adapter: str | None) -> None:
        self._engine = engine
        self._adapter = adapter

    async def tokenize(self, **fields: Any) -> list[int]:
        return await asyncio.to_thread(self._engine.tokenize, **fields)

    async def generate(self, **fields: Any) -> Meta:
        reply = await self._engine.async_generate(**fields, lora_path=self._adapter)
        return msgspec.convert(reply, _Generated).meta_info


@asynccontextmanager
async def remote(url: str, api_key: str | None, adapter: str | None = None) -> AsyncIterator[Backend]:
    async with connect(url, api_key) as client:
        yield _Remote(client, adapter)


@asynccontextmanager
async def embedded(
    model: str | None, config: Path | None, adapter: str | None = None
) -> AsyncIterator[Backend]:
    """`adapter` is a name of the config's, or else a folder."""
    from logitline.config import load_config
    from logitline.engine import Engine

    named = load_config(config).lora if config else {}
    lora = {adapter: adapter} if adapter and adapter not in named else {}
    with Engine(model_path=model, config=config, lora=lora) as engine:
        yield _Embedded(engine, adapter)
