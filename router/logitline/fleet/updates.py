"""Changes the weights of the whole fleet at once, and brings late replicas up to date."""

import asyncio
import logging
import time
from collections.abc import Hashable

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
        # A checkpoint may be overwritten in place, so its path and version do not say what was read.
        self._fingerprints: dict[tuple[Weights, Hashable], str] = {}
        self._catching_up: dict[Connection, asyncio.Task[None]] = {}

    def joined(self, connection: Connection) -> None:
        others = [other for other in self._dispatcher.connections if other is not connection]
        served = any(Weights.of(other.ready) == self.versions.current for other in others)
        if self.versions.joined(Weights.of(connection.ready), current_is_served=served):
            self._due[connection] = 0.0
        self.review()

    def redeclared(self, connection: Connection, before: Ready) -> None:
        if not self._loading:
            if not connection.outdated and connection.ready != before:  # another router's update
                self._fingerprints.clear()
            self.versions.changed(Weights.of(before), Weights.of(connection.ready))
        self.review()

    def review(self) -> None:
        """Keep requests from replicas with old weights, and send those the current ones."""
        if self._loading:
            return
        # Another router's update reaches the replicas one by one. Give it a lease before helping.
        now, due = time.monotonic(), {}
        for connection in self._dispatcher.connections:
            connection.outdated = self._is_outdated(connection)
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

    def _is_outdated(self, connection: Connection) -> bool:
        weights = Weights.of(connection.ready)
        if weights != self.versions.current:
            return self.versions.is_outdated(weights)
        fingerprint = connection.ready.fingerprint
        return self._fingerprints.setdefault((weights, connection.kind), fingerprint) != fingerprint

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
        served = _fingerprints_of([connection for connection in before if not connection.outdated])
        problems = await asyncio.gather(*(connection.load(*weights) for connection in before))
        outcomes = dict(zip(before, problems, strict=True))
        loaded = [connection for connection, problem in outcomes.items() if problem is None]
        # One that was lost meanwhile has refused nothing, and is caught up when it is back.
        refused = [each for each in outcomes if each not in loaded and not (loaded and each.leaving)]
        if not refused:
            self.versions.updated(Weights.of(loaded[0].ready))
            self._fingerprints = _fingerprints_of(loaded)
            _log.info("Serving weight version %r", weights.version)
            return
        if loaded:
            self.versions.updated(self.versions.current or before[loaded[0]])
            self._fingerprints |= served
            await asyncio.gather(*(connection.load(*before[connection]) for connection in loaded))
        text = f"The weights were not updated: replica {refused[0].name}: {outcomes[refused[0]]}"
        raise RequestError(text, param="model_path")

    async def _catch_up(self, connection: Connection) -> None:
        try:
            weights = self.versions.current
            assert weights is not None
            problem = None if self._loading else await connection.load(*weights)
            if problem is None and Weights.of(connection.ready) == weights and connection.outdated:
                problem = f"{weights.model} now gives another fingerprint, so it waits for the next update"
            if problem is not None:
                _log.warning(
                    "%s cannot load weight version %r: %s", connection.name, weights.version, problem
                )
            self._due[connection] = time.monotonic() + self._dispatcher.settings.lease_seconds
        finally:
            del self._catching_up[connection]


def _fingerprints_of(connections: list[Connection]) -> dict[tuple[Weights, Hashable], str]:
    return {(Weights.of(each.ready), each.kind): each.ready.fingerprint for each in connections}
