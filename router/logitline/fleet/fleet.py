"""The fleet as the rest of the router sees it."""

import asyncio
import logging
from collections.abc import Awaitable, Coroutine, Mapping
from typing import Any, TypeVar

from logitline.config import Config
from logitline.config.schema import PauseName
from logitline.errors import RequestError, StartupError
from logitline.fleet.admin.adapters import Adapters, unknown_adapter
from logitline.fleet.admin.flush import flush_caches
from logitline.fleet.admin.updates import Updater
from logitline.fleet.replicas.connection import Connection
from logitline.fleet.replicas.roster import Roster
from logitline.fleet.requests.errand import Errand
from logitline.fleet.requests.placer import Placer
from logitline.fleet.requests.ticket import Ticket
from logitline.fleet.rules.binding import Adapter, Binding
from logitline.fleet.rules.declared import unavailable, widest
from logitline.fleet.rules.model import RouterModel
from logitline.fleet.rules.versions import INITIAL_VERSION, WeightVersion
from logitline.metrics import Metrics
from logitline.status import AdapterStatus, FleetStatus
from logitline_protocol.lines import Begin, Ready

Result = TypeVar("Result")

_log = logging.getLogger("logitline")

_TICK_SECONDS = 0.25
_STARTUP_POLL_SECONDS = 0.02
_FIXED_KEYS: tuple[str, ...] = ("model", "revision", "tokenizer", "served_model_name", "host", "port")
_FIXED_KEYS += ("response_template", "template_date", "lora")


class Fleet:
    """All calls are made on the event loop that ran `start`, which may be any thread's."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.config_problem: str | None = None  # set by whoever watches the config file
        self.declared: Ready | None = None  # the widest of what replicas declare, kept while they are down
        self.model = RouterModel()
        self.has_started = False
        self.metrics = Metrics(self.status)
        self._placer = Placer(config.fleet, self.metrics)
        self._updater = Updater(self._placer, lambda ready: self.model.conflict(ready))
        self._adapters = Adapters(self._placer)
        self._lacks_adapters = bool(config.lora)  # those of the config
        self._roster = Roster(self)
        self._tasks: set[asyncio.Task[object]] = set()
        self._closed = False

    # Life cycle

    async def start(self) -> None:
        """Start the replicas, without waiting for them."""
        self._roster.follow_config()
        self._tasks |= {asyncio.create_task(self._keep_time()), asyncio.create_task(self._follow_dns())}

    async def expect_vocab(
        self, vocab: int | None, tokenizer: str = "", end_ids: tuple[int, ...] = ()
    ) -> None:
        """Refuse replicas of another model from now on. They start before the router has read its own."""
        self.model = RouterModel(vocab, tokenizer, end_ids)
        self._check_models()
        self._replicas_changed()

    async def wait_ready(self) -> None:
        """Wait for all of the router's own processes, for some replica at all, and for the adapters."""
        while not self._serving:
            for replica in self._roster:
                if replica.problem is not None and replica.last_ready is None and not replica.spec.address:
                    raise StartupError(f"replica {replica.spec.name} cannot start: {replica.problem}")
            if self._closed:
                raise StartupError("the server was stopped before it was ready")
            await asyncio.sleep(_STARTUP_POLL_SECONDS)
        for name, path in self.config.lora.items() if self._lacks_adapters else ():
            try:
                await self._adapters.load(name, path)
            except RequestError as error:
                raise StartupError(f"cannot serve the adapter {name}: {error}") from None
        self._lacks_adapters = False

    async def reconfigure(self, config: Config) -> None:
        """Follow a new config, or raise StartupError and keep the old one."""
        for key in _FIXED_KEYS:
            if getattr(config, key) != getattr(self.config, key):
                raise StartupError(f"`{key}` can change only with a restart")
        self.config, self._placer.settings = config, config.fleet
        self._roster.follow_config()
        self._replicas_changed()

    def refuse_all(self) -> None:
        """Fail what is still open, and all that comes later."""
        self._closed = True
        for errand in list(self._placer.errands):
            errand.fail(
                RequestError("The server is shutting down.", status=503, code="shutdown", retry_after=1)
            )

    async def close(self) -> None:
        """Refuse all requests, and end every process."""
        self.refuse_all()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._roster.close()

    # Requests

    def submit(self, begins: list[Begin], *, open_ended: bool = False) -> Ticket:
        """Admit all sequences of one request, each with its index as `slot`. Raises RequestError at once.

        `open_ended` says that `max_new` is only what the widest context leaves.
        """
        placer = self._placer
        adapters = {name: self._adapter(name) for begin in begins if (name := begin.params.adapter)}
        errand = Errand(begins, placer, open_ended, adapters)
        if self._closed:
            raise unavailable()
        if not placer.could_serve(errand):
            self._roster.check_worth_waiting(errand.needs, self.declared, placer.declarations)
        placer.admit(errand)
        if not errand.ticket.bindings:  # in case that it is aborted before it starts
            fingerprint = self.declared.fingerprint if self.declared else ""
            errand.ticket.bindings.append(Binding(self.weight_version, fingerprint, adapters))
        return errand.ticket

    # Administration

    def pause(self, mode: PauseName = "hold") -> Awaitable[None]:
        """Hold new requests. Awaiting it waits until those that have started are as the mode has them."""
        self._placer.paused = True
        if mode == "abort":
            self.abort_all()
        return self._to_its_end(self._settle(mode))

    def resume(self) -> None:
        self._placer.paused = False
        self._placer.place_waiting()

    def abort_all(self) -> None:
        self._placer.abort_all()

    async def flush(self) -> str | None:
        """Gives a warning if a cache was out of reach. Raises RequestError if a replica has failed to."""
        return await flush_caches(self._placer.connections, self._roster)

    async def load_adapter(self, name: str, path: str, replace: bool = True) -> Adapter:
        """Requests that have started keep what the name stood for."""
        return await self._to_its_end(self._adapters.load(name, path, replace))

    async def unload_adapter(self, name: str) -> None:
        """Requests that have been admitted are still served."""
        await self._adapters.unload(name)

    async def update_weights(
        self, model_path: str, weight_version: str, abort_all: bool = False, keep: bool = False
    ) -> str | None:
        """Returns when every replica serves the new weights, with any warning, or raises RequestError."""
        return await self._to_its_end(
            self._update(WeightVersion(model_path, weight_version), abort_all, keep)
        )

    def _to_its_end(self, work: Coroutine[Any, Any, Result]) -> Awaitable[Result]:
        """A caller that hangs up must not leave the fleet half changed."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return asyncio.shield(task)

    async def _settle(self, mode: PauseName) -> None:
        placer = self._placer
        if mode == "wait":
            await placer.wait_while(lambda _: placer.paused)
        elif mode == "keep":
            await placer.wait_while(lambda errand: placer.paused and not errand.can_change_weights)
            if placer.paused:
                placer.keep_all()

    async def _update(self, weights: WeightVersion, abort_all: bool, keep: bool) -> str | None:
        try:
            warnings = await self._updater.update(weights, abort_all, keep)
        finally:
            self._check_models()
            self._replicas_changed()
        up = (replica for replica in self._roster if replica.connection)
        warnings += [f"Replica {each.spec.name}: {each.warning}." for each in up if each.warning]
        return " ".join(warnings) or None

    # State

    @property
    def healthy(self) -> bool:
        """Whether a request can be served, if only after a pause."""
        return self._serving and not self._lacks_adapters

    @property
    def adapters(self) -> Mapping[str, Adapter]:
        return self._placer.adapters

    @property
    def _serving(self) -> bool:
        serving = any(connection.serving for connection in self._placer.connections)
        return serving and self.has_started and not self._closed

    @property
    def model_path(self) -> str:
        current = self._updater.versions.current
        return current.model if current else self.config.model

    @property
    def weight_version(self) -> str:
        current = self._updater.versions.current
        return current.version if current else INITIAL_VERSION

    def status(self) -> FleetStatus:
        placer = self._placer
        return FleetStatus(
            model=self.model_path,
            weight_version=self.weight_version,
            healthy=self.healthy,
            paused=placer.paused,
            open_requests=len(placer.errands),
            queued_requests=len(placer.queue),
            queued_tokens=placer.queued_tokens,
            replicas=self._roster.status(),
            config_problem=self.config_problem,
            adapters=[AdapterStatus(*adapter) for adapter in self.adapters.values()],
        )

    # What replicas report

    def joined(self, connection: Connection) -> None:
        self._placer.connections.append(connection)
        self._updater.joined(connection)
        self._adapters.review()
        self._replicas_changed()

    def left(self, connection: Connection, fault: str | None) -> None:
        self._placer.connections.remove(connection)
        connection.close(fault)
        self._replicas_changed()

    def redeclared(self, connection: Connection, before: Ready) -> None:
        if not self._updater.loading:  # which first has such a replica go back
            self._check_models()
        if not self.model.conflict(connection.ready):
            self._updater.redeclared(connection, before)
        self._replicas_changed()

    def slots_freed(self) -> None:
        self._placer.place_waiting()

    def _adapter(self, name: str) -> Adapter:
        if adapter := self.adapters.get(name):
            return adapter
        raise unavailable() if self._lacks_adapters else unknown_adapter(name, "model")

    def _check_models(self) -> None:
        for replica in self._roster:
            replica.check_model()

    def _replicas_changed(self) -> None:
        # Those that serve come first, so that the fingerprint is a current one.
        known = [each.ready for each in self._placer.connections if each.serving]
        known += [ready for replica in self._roster if (ready := replica.declared) is not None]
        known = [ready for ready in known if not self.model.conflict(ready)]
        self._placer.declarations = set(known)
        if known:
            self.declared = widest(known)
        if self._placer.connections and not self.has_started:
            self.has_started = all(
                each.last_ready or each.spec.address for each in self._roster.wanted.values()
            )
        self._placer.place_waiting()

    async def _keep_time(self) -> None:
        while True:
            seconds = min(_TICK_SECONDS, self.config.fleet.lease_seconds / 4)
            await asyncio.sleep(seconds)
            self._roster.tick(seconds)
            self._updater.review()
            self._adapters.review()
            self._placer.expire(seconds, self.weight_version)
            self._placer.place_waiting()

    async def _follow_dns(self) -> None:
        while True:
            await self._roster.resolve()
            await asyncio.sleep(self.config.fleet.dns_seconds)
