"""Keeps one wanted replica connected: starts or dials it, watches it, and starts over when it is lost."""

import asyncio
import contextlib
import logging
import tempfile
import time
from collections.abc import AsyncIterator, Coroutine
from typing import Any, Protocol, TypeVar

from logitline.config import Config, ReplicaGroup
from logitline.fleet.replicas.connection import Connection, Watcher
from logitline.fleet.replicas.handshake import Lost, greet
from logitline.fleet.replicas.process import Child
from logitline.fleet.rules.declared import narrowed
from logitline.fleet.rules.model import RouterModel
from logitline.fleet.rules.phases import ConnectionPhase
from logitline.fleet.rules.specs import Spec
from logitline.status import ReplicaState, ReplicaStatus
from logitline_protocol.codec import ProtocolError
from logitline_protocol.lines import Ready
from logitline_protocol.links import Link, LinkClosed, StdioLink, ZmqLink

_log = logging.getLogger("logitline")

_FIRST_DELAY = 0.1
_LONGEST_DELAY = 30.0
_LONGEST_REDIAL = 2.0  # dialling costs nothing, unlike a start
_STABLE_SECONDS = 30.0
_LAST_WORDS_SECONDS = 0.1
_EXIT_SECONDS = 30.0

Result = TypeVar("Result")


class Supervisor(Watcher, Protocol):
    config: Config
    model: RouterModel
    has_started: bool

    def joined(self, connection: Connection) -> None: ...

    def left(self, connection: Connection, fault: str | None) -> None: ...


class Replica:
    def __init__(
        self, spec: Spec, group: ReplicaGroup, supervisor: Supervisor, after: list["Replica"]
    ) -> None:
        """It starts when the replicas in `after` have ended."""
        self.spec = spec
        self.group = group
        self.connection: Connection | None = None
        self.last_ready: Ready | None = None
        self.problem: str | None = None
        self.warning: str | None = None
        self.down_since = time.monotonic()
        self._supervisor = supervisor
        self._child: Child | None = None
        self._restarts = 0
        self._served = 0
        self._verdict: asyncio.Future[str] | None = None
        self._deadline: float | None = None  # of a drain
        self.task = asyncio.create_task(self._run(after), name=f"replica {spec.name}")

    @property
    def settled(self) -> bool:
        """Whether its first start has succeeded or failed."""
        return self.last_ready is not None or self.problem is not None

    @property
    def declared(self) -> Ready | None:
        """What it can do, or could before it was lost."""
        if self.connection is not None:
            return self.connection.ready
        return self.last_ready and narrowed(self.last_ready, self.group)

    def regroup(self, group: ReplicaGroup) -> None:
        self.group = group
        if self.connection is not None:
            self.connection.narrow(group)

    def retire(self, seconds: float) -> None:
        """Take no new requests. What is left after so many seconds moves to other replicas."""
        self._deadline = time.monotonic() + seconds
        if self.connection is None:
            self.end()
        elif not self.connection.leaving:
            self.connection.life.enter(ConnectionPhase.RETIRING)

    def end(self) -> None:
        if not self.task.cancelling():
            self.task.cancel()

    def tick(self, seconds: float) -> None:
        connection, settings = self.connection, self._supervisor.config.fleet
        if connection is None:
            return
        if self._deadline is not None and (not connection.slots or time.monotonic() > self._deadline):
            self.end()
            return
        connection.ping()
        verdict = connection.liveness.tick(
            seconds,
            has_slots=bool(connection.slots),
            lease=settings.lease_seconds,
            stall=settings.stall_seconds,
        )
        if verdict is not None:
            self._give_up(verdict)

    def check_model(self) -> None:
        """Judge what it declares now. The router may have read its own tokenizer only after it joined."""
        connection, model = self.connection, self._supervisor.model
        if connection is None:
            return
        if problem := model.conflict(connection.ready):
            connection.life.enter(ConnectionPhase.LEAVING)
            self.last_ready = self.warning = None
            self._give_up(problem)
            return
        self.last_ready = connection.declared
        if (warning := model.other_ends(connection.ready)) not in (None, self.warning):
            _log.warning("%s: %s", self.spec.name, warning)
        self.warning = warning

    def status(self) -> ReplicaStatus:
        status = ReplicaStatus(
            name=self.spec.name,
            state=self._state(),
            pid=self._child.process.pid if self._child else None,
            restarts=self._restarts,
            problem=self.problem,
            warning=self.warning,
            served=self._served,
        )
        if (connection := self.connection) is not None:
            ready, load = connection.ready, connection.status
            status.slots, status.context, status.logprobs = ready.slots, ready.ctx, ready.logprobs
            status.fingerprint, status.weight_version = ready.fingerprint, ready.weight_version
            status.in_flight, status.served = len(connection.slots), self._served + connection.served
            status.running, status.waiting, status.preemptions = load.running, load.waiting, load.preemptions
            status.pages_used, status.pages_total = load.pages_used, load.pages_total
        return status

    def _give_up(self, reason: str) -> None:
        if self._verdict is not None and not self._verdict.done():
            self._verdict.set_result(reason)

    def _state(self) -> ReplicaState:
        connection = self.connection
        if self._deadline is not None or (connection and connection.leaving):
            return "draining"
        if connection is None:
            return "starting" if self._child or not self.settled else "down"
        return "loading" if connection.outdated or connection.status.loading else "serving"

    async def _run(self, after: list["Replica"]) -> None:
        if after:
            await asyncio.wait([replica.task for replica in after])
        delay = _FIRST_DELAY
        while self._deadline is None:
            served, started = self._served, time.monotonic()
            try:
                async with self._open() as link:
                    await self._serve(link, await self._watch(self._greet(link)))
            except Lost as lost:
                problem = str(lost)
            except Exception as error:  # such as a full disk; this replica must not be forgotten over it
                _log.exception("Cannot keep %s running", self.spec.name)
                problem = f"it met {error!r}"
            if self._served > served or (self.down_since > started + _STABLE_SECONDS):
                delay = _FIRST_DELAY
            # The fleet reports these.
            is_fatal = not (self._supervisor.has_started or self.settled or self.spec.address)
            if not is_fatal and (problem != self.problem or self.down_since > started):
                _log.warning("%s is down: %s", self.spec.name, problem)
            self.problem = problem
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LONGEST_REDIAL if self.spec.address else _LONGEST_DELAY)

    async def _greet(self, link: Link) -> Ready:
        settings = self._supervisor.config.fleet
        if self._child is None:
            return await greet(link, settings.lease_seconds)
        # A process of our own may be downloading, and we would see it exit.
        patience = settings.start_seconds
        return await greet(link, patience, f"it sent no READY within {patience:g} s (start_seconds)")

    @contextlib.asynccontextmanager
    async def _open(self) -> AsyncIterator[Link]:
        spec = self.spec
        async with contextlib.AsyncExitStack() as stack:
            link: Link
            if spec.address is not None:
                link = ZmqLink(spec.address, self._supervisor.config.worker_key)
            elif spec.is_worker:
                address = (
                    f"ipc://{stack.enter_context(tempfile.TemporaryDirectory(prefix='logitline-'))}/socket"
                )
                await self._start((*spec.command, f"--listen={address}", "--exit-with-stdin"), stack)
                link = ZmqLink(address)
            else:
                process = (await self._start(spec.command, stack)).process
                assert process.stdout is not None and process.stdin is not None
                link = StdioLink(process.stdout, process.stdin)
            stack.callback(link.close)
            yield link

    async def _start(self, command: tuple[str, ...], stack: contextlib.AsyncExitStack) -> Child:
        try:
            child = self._child = await Child.start(command, talks_on_stdout=not self.spec.is_worker)
        except OSError as error:
            raise Lost(f"cannot run {command[0]}: {error.strerror}") from None

        @stack.push_async_callback
        async def stop() -> None:
            # One that is let go may tidy up. One that has failed may not even be listening.
            await child.stop(gently=self.task.cancelling() > 0 and not child.starting)
            self._child = None

        return child

    async def _serve(self, link: Link, ready: Ready) -> None:
        if problem := self._supervisor.model.conflict(ready):
            raise Lost(problem)
        if self._child is not None:
            self._child.starting = False
        connection = self.connection = Connection(self.spec, link, ready, self.group, self._supervisor)
        _log.info("%s is ready: %s, fingerprint %s", self.spec.name, ready.model, ready.fingerprint)
        self.check_model()
        fault = None
        try:
            self._supervisor.joined(connection)
            await self._watch(connection.listen())
        except Exception as error:
            fault = None if connection.leaving else str(error)
            raise
        finally:
            self.connection, self.down_since = None, time.monotonic()
            self._served += connection.served
            self._restarts += 1
            self._supervisor.left(connection, fault)

    async def _watch(self, conversation: Coroutine[Any, Any, Result]) -> Result:
        """Await it, unless the process exits or `tick` gives the replica up first. Raises Lost."""
        talk = asyncio.create_task(conversation)
        verdict = self._verdict = asyncio.get_running_loop().create_future()
        exited = asyncio.create_task(self._child.exit_reason()) if self._child else verdict
        try:
            await asyncio.wait([talk, exited, verdict], return_when=asyncio.FIRST_COMPLETED)
            if self._child and not talk.done() and not verdict.done():
                await asyncio.wait([talk], timeout=_LAST_WORDS_SECONDS)  # its last lines may trail its exit
            if self._child and talk.done() and isinstance(talk.exception(), LinkClosed):
                # The exit says more about the cause. It is worth a wait as long as no request is held up.
                patience = _EXIT_SECONDS if self._child.starting else _LAST_WORDS_SECONDS
                await asyncio.wait([exited], timeout=patience)
            if not talk.done():
                raise Lost(verdict.result() if verdict.done() else exited.result())
            return talk.result()
        except LinkClosed as error:
            raise Lost(exited.result() if exited.done() else f"its connection ended: {error}") from None
        except ProtocolError as error:
            raise Lost(f"it broke the protocol: {error}") from None
        finally:
            talk.cancel()
            exited.cancel()
