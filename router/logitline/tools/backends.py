"""The two places where a command's requests can run: a server, or an Engine in this process."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import msgspec

from logitline.errors import RequestError
from logitline.tools.client import SILENCE_SECONDS, connect

if TYPE_CHECKING:
    from logitline.engine import Engine

Shape = TypeVar("Shape")


class Poster(Protocol):
    async def post(self, path: str, body: Any, shape: type[Shape]) -> Shape:
        """The reply of that route, or a RequestError."""

    async def get(self, path: str, shape: type[Shape]) -> Shape: ...


class Embedded:
    """An Engine behind the routes of a server."""

    def __init__(self, engine: "Engine") -> None:
        self.engine = engine

    async def post(self, path: str, body: Any, shape: type[Shape]) -> Shape:
        if path == "/tokenize":
            reply = {"tokens": await asyncio.to_thread(self.engine.tokenize, **body)}
        else:
            reply = await self.engine.async_post(path, body)
        return msgspec.convert(reply, shape)

    async def get(self, path: str, shape: type[Shape]) -> Shape:
        from logitline.api.information import describe_tokenizer

        if path != "/tokenizer_info":
            raise RequestError(f"An embedded engine has no {path}.", status=404)
        return msgspec.convert(describe_tokenizer(self.engine._service), shape, from_attributes=True)


@asynccontextmanager
async def start_engine(
    model: str | None, config: Path | None, *adapters: str | None
) -> AsyncIterator[Embedded]:
    """An adapter is a name of the config's, or else a folder, which is loaded under its path as its name."""
    from logitline.config import load_config
    from logitline.engine import Engine

    named = load_config(config).lora if config else {}
    lora = {adapter: adapter for adapter in adapters if adapter and adapter not in named}
    with Engine(model_path=model, config=config, lora=lora) as engine:
        yield Embedded(engine)


def open_backend(
    url: str,
    api_key: str | None,
    model: str | None,
    config: Path | None,
    *,
    silence: float | None = SILENCE_SECONDS,
) -> AbstractAsyncContextManager[Poster]:
    """An Engine if there is a model or a config, and otherwise the server. Nothing starts before entry."""
    return start_engine(model, config) if model or config else connect(url, api_key, silence)
