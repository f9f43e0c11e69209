"""Changes the weights of the whole fleet at once, and brings late replicas up to date."""

import asyncio
import logging
import time

from logitline.errors import RequestError
from logitline.fleet.connection import Connection
from logitline.fleet.dispatch import Dispatcher, unavailable
from logitline.fleet.versions import Versions, Weights
from logitline_protocol.lines import Ready

_log = logging.getLogger("logitline")

_POLL_SECONDS = 0.005


class Updater:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.versions = Versions()
        self._dispatcher = dispatcher
        self._one_at_a_time = asyncio.Lock()
        self._loading = False
        self._due: dict[Connection, float] = {}  # when each outdated replica is to be caught up
        self._catching_up: dict[Connection, asyncio.Task[None]] = {}

    def joined(self, connection: Connection) -> None:
        others = [other for other in self._dispatcher.connections if other is not connection]
        served = any(Weights.of(other.ready) == self.versions.current for other in others)
        if self.versions.joined(Weights.of(connection.ready), current_is_served=served):
            self._due[connection] = 0.0
        self.review()

    def redeclared(self, connection: Connection, before: Ready) -> None:
        if not self._loading:
            self.versions.changed(Weights.of(before), Weights.of(connection.ready))
        self.review()

    def review(self) -> None:
        """Keep requests from replicas with old weights, and send those the current ones."""
        if self._loading:
            return
        # Another router's update reaches the replicas one by one. Give it a lease before helping.
        now, due = time.monotonic(), {}
        for connection in self._dispatcher.connections:
            connection.outdated = self.versions.is_outdated(Weights.of(connection.ready))
            if connection.outdated and "load" in connection.ready.features:
                due[connection] = self._due.get(connection, now + self._dispatcher.settings.lease_seconds)
                if due[connection] <= now and connection not in self._catching_up:
                    self._catching_up[connection] = asyncio.create_task(self._catch_up(connection))
        self._due = due

    async def update(self, weights: Weights, abort_all: bool) -> None:
        dispatcher = self._dispatcher
        async with self._one_at_a_time:
            self._check_replicas()
            dispatcher.updating = True
            try:
                if abort_all:
                    for job in list(dispatcher.jobs):
                        job.abort()
                while any(job.bound_to is not None and not job.parked for job in dispatcher.jobs):
                    await asyncio.sleep(_POLL_SECONDS)
                self._loading = True
                await self._load_everywhere(weights)
            finally:
                dispatcher.updating = self._loading = False
                self._due = dict.fromkeys(dispatcher.connections, 0.0)
                self.review()
                dispatcher.place_waiting()

    def _check_replicas(self) -> list[Connection]:
        connections = [each for each in self._dispatcher.connections if not (each.retiring or each.leaving)]
        if not connections:
            raise unavailable()
        for connection in connections:
            if "load" not in connection.ready.features:
                raise RequestError(f"Replica {connection.name} cannot load other weights.")
        return connections

    async def _load_everywhere(self, weights: Weights) -> None:
        before = {connection: Weights.of(connection.ready) for connection in self._check_replicas()}
        problems = await asyncio.gather(*(connection.load(*weights) for connection in before))
        outcomes = dict(zip(before, problems, strict=True))
        loaded = [connection for connection, problem in outcomes.items() if problem is None]
        # One that was lost meanwhile has refused nothing, and is caught up when it is back.
        refused = [each for each in outcomes if each not in loaded and not (loaded and each.leaving)]
        if not refused:
            self.versions.updated(Weights.of(loaded[0].ready))
            _log.info("Serving weight version %r", weights.version)
            return
        if loaded:
            self.versions.updated(self.versions.current or before[loaded[0]])
            await asyncio.gather(*(connection.load(*before[connection]) for connection in loaded))
        text = f"The weights were not updated: replica {refused[0].name}: {outcomes[refused[0]]}"
        raise RequestError(text, param="model_path")

    async def _catch_up(self, connection: Connection) -> None:
        try:
            weights = self.versions.current
            assert weights is not None
            problem = None if self._loading else await connection.load(*weights)
            if problem is not None:
                _log.warning(
                    "%s cannot load weight version %r: %s", connection.name, weights.version, problem
                )
            self._due[connection] = time.monotonic() + self._dispatcher.settings.lease_seconds
        finally:
            del self._catching_up[connection]
