"""Changes the weights of the whole fleet at once, and brings late replicas up to date."""

import asyncio
import logging
import time
from collections.abc import Callable, Hashable

from logitline.errors import RequestError
from logitline.fleet.replicas.connection import Connection
from logitline.fleet.requests.placer import Placer
from logitline.fleet.rules.declared import unavailable
from logitline.fleet.rules.phases import ConnectionPhase, UpdatePhase
from logitline.fleet.rules.versions import Versions, WeightVersion
from logitline_protocol.lines import Ready

_log = logging.getLogger("logitline")


class Updater:
    def __init__(self, placer: Placer, conflict: Callable[[Ready], str | None]) -> None:
        """`conflict` says why the router cannot work with what a replica declares."""
        self.versions = Versions()
        self._placer = placer
        self._one_at_a_time = asyncio.Lock()
        self._life = placer.update
        self._conflict = conflict
        self._due: dict[Connection, float] = {}  # when each outdated replica is to be caught up
        # A checkpoint may be overwritten in place, so its path and version do not say what was read.
        self._fingerprints: dict[tuple[WeightVersion, Hashable], str] = {}
        self._catching_up: dict[Connection, asyncio.Task[None]] = {}

    @property
    def loading(self) -> bool:
        """Whether what replicas declare is this router's own doing, and not yet the last word."""
        return self._life.phase in (UpdatePhase.LOADING, UpdatePhase.REVERTING)

    def joined(self, connection: Connection) -> None:
        others = [other for other in self._placer.connections if other is not connection]
        served = any(WeightVersion.of(other.ready) == self.versions.current for other in others)
        if self.versions.joined(WeightVersion.of(connection.ready), current_is_served=served):
            self._due[connection] = 0.0
        self.review()

    def redeclared(self, connection: Connection, before: Ready) -> None:
        if not self.loading:
            if connection.serving and connection.ready != before:  # another router's update
                self._fingerprints.clear()
            self.versions.changed(WeightVersion.of(before), WeightVersion.of(connection.ready))
        self.review()

    def review(self) -> None:
        """Keep requests from replicas with old weights, and send those the current ones."""
        if self.loading:
            return
        # Another router's update reaches the replicas one by one. Give it a lease before helping.
        now, due = time.monotonic(), {}
        for connection in self._placer.connections:
            if connection.staying:
                outdated = self._is_outdated(connection)
                connection.life.enter(ConnectionPhase.OUTDATED if outdated else ConnectionPhase.SERVING)
            if connection.outdated and "load" in connection.ready.features:
                due[connection] = self._due.get(connection, now + self._placer.settings.lease_seconds)
                if due[connection] <= now and connection not in self._catching_up:
                    self._catching_up[connection] = asyncio.create_task(self._catch_up(connection))
        self._due = due

    async def update(self, weights: WeightVersion, abort_all: bool, keep: bool) -> list[str]:
        """Gives what the caller should know of replicas that were lost meanwhile."""
        placer = self._placer
        async with self._one_at_a_time:
            self._check_replicas()
            try:
                if keep:
                    self._life.enter(UpdatePhase.STAGING)
                    await self._stage_everywhere(weights)
                self._life.enter(UpdatePhase.DRAINING)
                if abort_all:
                    placer.abort_all()
                # Those that will be kept run on meanwhile, so that their streams do not wait for the others.
                await placer.wait_while(lambda errand: not (keep and errand.can_change_weights))
                if keep:
                    placer.keep_all()
                self._life.enter(UpdatePhase.LOADING)
                return await self._load_everywhere(weights)
            finally:
                self._life.enter(UpdatePhase.IDLE)
                self._due = dict.fromkeys(placer.connections, 0.0)
                self.review()
                placer.place_waiting()

    def _is_outdated(self, connection: Connection) -> bool:
        weights = WeightVersion.of(connection.ready)
        if weights != self.versions.current:
            return self.versions.is_outdated(weights)
        fingerprint = connection.ready.fingerprint
        return self._fingerprints.setdefault((weights, connection.kind), fingerprint) != fingerprint

    def _check_replicas(self) -> list[Connection]:
        connections = [each for each in self._placer.connections if each.staying]
        if not connections:
            raise unavailable()
        for connection in connections:
            if "load" not in connection.ready.features:
                raise RequestError(f"Replica {connection.name} cannot load other weights.")
        return connections

    async def _stage_everywhere(self, weights: WeightVersion) -> None:
        able = [each for each in self._check_replicas() if "stage" in each.ready.features]
        problems = await asyncio.gather(*(each.stage(*weights) for each in able))
        for connection, problem in zip(able, problems, strict=True):
            if problem and not connection.leaving:
                await asyncio.gather(*(each.stage("", "") for each in able))  # which frees their copies
                raise RequestError(_not_updated(connection, problem), param="model_path")

    async def _load_everywhere(self, weights: WeightVersion) -> list[str]:
        before = {connection: WeightVersion.of(connection.ready) for connection in self._check_replicas()}
        served = _fingerprints_of([connection for connection in before if not connection.outdated])
        problems = await _load(dict.fromkeys(before, weights))
        loaded = [connection for connection in before if connection not in problems]
        # One that was lost meanwhile has refused nothing, and is caught up when it is back.
        refusals = {each: problem for each, problem in problems.items() if not (loaded and each.leaving)}
        refusals |= {each: conflict for each in loaded if (conflict := self._conflict(each.ready))}
        if not refusals:
            self.versions.updated(WeightVersion.of(loaded[0].ready))
            self._fingerprints = _fingerprints_of(loaded)
            _log.info("Serving weight version %r", weights.version)
            return [
                f"Replica {each.name} loads them when it is back: {why}." for each, why in problems.items()
            ]
        text = _not_updated(*next(iter(refusals.items())))
        if loaded:
            self._life.enter(UpdatePhase.REVERTING)
            self.versions.updated(self.versions.current or before[loaded[0]])
            self._fingerprints |= served
            for connection, problem in (await _load({each: before[each] for each in loaded})).items():
                text += f". Replica {connection.name} could not go back, and serves nothing: {problem}"
        raise RequestError(text, param="model_path")

    async def _catch_up(self, connection: Connection) -> None:
        try:
            weights = self.versions.current
            assert weights is not None
            problem = None if self.loading else await connection.load(*weights)
            if problem is None and WeightVersion.of(connection.ready) == weights and connection.outdated:
                problem = f"{weights.model} now gives another fingerprint, so it waits for the next update"
            if problem is not None:
                _log.warning(
                    "%s cannot load weight version %r: %s", connection.name, weights.version, problem
                )
            self._due[connection] = time.monotonic() + self._placer.settings.lease_seconds
        finally:
            del self._catching_up[connection]


def _not_updated(refuser: Connection, reason: str) -> str:
    return f"The weights were not updated: replica {refuser.name}: {reason}"


async def _load(wanted: dict[Connection, WeightVersion]) -> dict[Connection, str]:
    """Gives what went wrong."""
    problems = await asyncio.gather(*(connection.load(*weights) for connection, weights in wanted.items()))
    return {each: problem for each, problem in zip(wanted, problems, strict=True) if problem is not None}


def _fingerprints_of(connections: list[Connection]) -> dict[tuple[WeightVersion, Hashable], str]:
    return {(WeightVersion.of(each.ready), each.kind): each.ready.fingerprint for each in connections}
