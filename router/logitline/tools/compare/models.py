"""The two models of a comparison, from their names."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

from logitline.tools.backends import Poster, Shape, start_engine
from logitline.tools.client import connect
from logitline.tools.score.backends import Backend


class Named(NamedTuple):
    place: str  # a URL, a config file, or what an Engine takes as its model
    adapter: str | None = None
    api_key: str | None = None

    def __str__(self) -> str:
        return f"{self.place} with {self.adapter}" if self.adapter else self.place

    @property
    def is_server(self) -> bool:
        return self.place.startswith(("http://", "https://"))


@asynccontextmanager
async def open_models(base: Named, other: Named) -> AsyncIterator[Sequence[Backend]]:
    async with AsyncExitStack() as stack:

        async def opened(named: Named, *adapters: str | None) -> Poster:
            if named.is_server:
                return await stack.enter_async_context(connect(named.place, named.api_key))
            where = (None, Path(named.place)) if named.place.endswith(".toml") else (named.place, None)
            return await stack.enter_async_context(start_engine(*where, *adapters))

        if base.place == other.place and base.adapter != other.adapter and not base.is_server:
            posters = [await opened(base, base.adapter, other.adapter)] * 2
        else:
            posters = [await opened(named, named.adapter) for named in (base, other)]
            if not (base.is_server or other.is_server):
                cores = Cores()
                posters = [_OnCores(poster, cores) for poster in posters]
        yield [Backend(posters[0], base.adapter), Backend(posters[1], other.adapter)]


class Cores:
    """Two Engines each have every core, and their threads spin while they wait. So they run in turns."""

    def __init__(self) -> None:
        self._door = asyncio.Lock()
        self._free = asyncio.Event()
        self._owner: object = None
        self._users = 0

    @asynccontextmanager
    async def held_by(self, owner: object) -> AsyncIterator[None]:
        """Any number of one owner's calls run together, in the order of their arrival."""
        async with self._door:
            if self._users and self._owner is not owner:
                await self._free.wait()
            self._owner = owner
            self._users += 1
            self._free.clear()
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._free.set()


class _OnCores:
    def __init__(self, poster: Poster, cores: Cores) -> None:
        self._poster = poster
        self._cores = cores

    async def get(self, path: str, shape: type[Shape]) -> Shape:
        return await self._poster.get(path, shape)

    async def post(self, path: str, body: Any, shape: type[Shape]) -> Shape:
        if path == "/tokenize":
            return await self._poster.post(path, body, shape)
        async with self._cores.held_by(self):
            return await self._poster.post(path, body, shape)
