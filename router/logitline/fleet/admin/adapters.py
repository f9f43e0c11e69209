"""Keeps every replica holding the adapters that have a name, or a request that still uses them."""

import asyncio
import logging
import time

from logitline.errors import RequestError
from logitline.fleet.replicas.connection import Connection
from logitline.fleet.requests.placer import Placer
from logitline.fleet.rules.binding import Adapter
from logitline.fleet.rules.declared import unavailable

_log = logging.getLogger("logitline")


class Adapters:
    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self._one_at_a_time = asyncio.Lock()
        self._in_use = False  # a fleet that never had one need not look through its requests
        self._catching_up: dict[Connection, asyncio.Task[None]] = {}
        self._retry_at: dict[tuple[Connection, Adapter], float] = {}

    async def load(self, name: str, path: str, replace: bool = True) -> Adapter:
        placer = self._placer
        async with self._one_at_a_time:
            if not replace and name in placer.adapters:
                text = (
                    "`lora_name`: An adapter has this name already. Send `load_inplace: true` to replace it."
                )
                raise RequestError(text, param="lora_name")
            self._in_use = True
            staying = [each for each in placer.connections if each.staying]
            able = [each for each in staying if "adapters" in each.ready.features]
            if not able:
                raise (
                    RequestError("No replica declares `adapters`.", param="lora_path")
                    if staying
                    else unavailable()
                )
            answers = dict(
                zip(able, await asyncio.gather(*(each.attach(path) for each in able)), strict=True)
            )
            for connection, (_, problem) in answers.items():
                # One that was lost meanwhile has refused nothing, and is caught up when it is back.
                if problem and not connection.leaving:
                    text = f"The adapter was not loaded: replica {connection.name}: {problem}"
                    raise RequestError(text, param="lora_path")
            digests = {digest for digest, problem in answers.values() if not problem}
            if not digests:
                raise unavailable()
            if len(digests) > 1:
                raise RequestError("The replicas found different adapters at this path.", param="lora_path")
            adapter = placer.adapters[name] = Adapter(name, path, digests.pop())
            for errand in placer.errands:
                errand.follow(adapter)
        _log.info("Serving the adapter %r", name)
        placer.place_waiting()
        return adapter

    async def unload(self, name: str) -> None:
        async with self._one_at_a_time:
            if self._placer.adapters.pop(name, None) is None:
                raise unknown_adapter(name, "lora_name")

    def review(self) -> None:
        placer = self._placer
        if not self._in_use:
            return
        used = (adapter for errand in placer.errands for adapter in errand.adapters.values())
        needed = dict.fromkeys([*placer.adapters.values(), *used])  # equal ones may have several paths
        now = time.monotonic()
        self._retry_at = {key: due for key, due in self._retry_at.items() if due > now}
        for connection in placer.connections:
            if (
                connection in self._catching_up
                or connection.leaving
                or "adapters" not in connection.ready.features
            ):
                continue
            # A DETACH must not cross the OK of an ATTACH.
            if not self._one_at_a_time.locked():
                for digest in connection.adapters - {adapter.digest for adapter in needed}:
                    connection.detach(digest)
            missing = [
                adapter
                for adapter in needed
                if adapter.digest not in connection.adapters and (connection, adapter) not in self._retry_at
            ]
            if missing:
                self._catching_up[connection] = asyncio.create_task(self._catch_up(connection, missing))

    async def _catch_up(self, connection: Connection, missing: list[Adapter]) -> None:
        try:
            for adapter in (each for each in missing if each.digest not in connection.adapters):
                digest, problem = await connection.attach(adapter.path)
                if digest != adapter.digest:
                    problem = problem or f"{adapter.path} now holds another, so it waits for the next load"
                    _log.warning("%s cannot load the adapter %r: %s", connection.name, adapter.name, problem)
                    self._retry_at[connection, adapter] = (
                        time.monotonic() + self._placer.settings.lease_seconds
                    )
                self._placer.place_waiting()
        finally:
            del self._catching_up[connection]


def unknown_adapter(name: str, field: str) -> RequestError:
    text = f"`{field}`: No adapter is loaded as `{name[:200]}`."
    return RequestError(text, param=field, status=404, code="model_not_found")
