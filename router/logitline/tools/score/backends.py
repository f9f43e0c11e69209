"""What scoring asks of a server or an Engine, in the dialect of /generate."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from msgspec import Struct

from logitline.errors import RequestError
from logitline.tools.backends import Poster, start_engine
from logitline.tools.client import connect


class Meta(Struct):
    system_fingerprint: str
    input_token_logprobs: list[tuple[float | None, int, str]]
    input_top_logprobs: list[list[tuple[float, int, str]] | None] = []


class About(Struct):
    """Of /tokenizer_info, which an older server lacks."""

    model_max_length: int = 0
    eos_token: str | None = None
    all_special_tokens: list[str] = []


class _Generated(Struct):
    meta_info: Meta


class _Tokens(Struct):
    tokens: list[int]


class Backend:
    def __init__(self, poster: Poster, adapter: str | None = None) -> None:
        self._poster = poster
        self._choice = {"lora_path": adapter} if adapter else {}

    async def about(self) -> About:
        try:
            return await self._poster.get("/tokenizer_info", About)
        except RequestError as error:
            if error.status in (404, 405):
                return About()
            raise

    async def tokenize(self, **fields: Any) -> list[int]:
        return (await self._poster.post("/tokenize", fields, _Tokens)).tokens

    async def generate(self, **fields: Any) -> Meta:
        return (await self._poster.post("/generate", fields | self._choice, _Generated)).meta_info


@asynccontextmanager
async def remote(url: str, api_key: str | None, adapter: str | None = None) -> AsyncIterator[Backend]:
    async with connect(url, api_key) as client:
        yield Backend(client, adapter)


@asynccontextmanager
async def embedded(
    model: str | None, config: Path | None, adapter: str | None = None
) -> AsyncIterator[Backend]:
    async with start_engine(model, config, adapter) as engine:
        yield Backend(engine, adapter)
