"""Several connections' commands to one engine, and its lines back to them. No I/O, thread or clock."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar, cast

from msgspec.structs import replace

from logitline_protocol.attached import Attached
from logitline_protocol.backlog import Backlog
from logitline_protocol.codec import BeginError, ProtocolError
from logitline_protocol.engine import AdaptableEngine, HostedEngine, LoadError, ReadAdapter, StagingEngine
from logitline_protocol.lines import (
    VERSION,
    Attach,
    Begin,
    Bye,
    Detach,
    Done,
    Error,
    Fail,
    Flush,
    Hello,
    Load,
    Ok,
    Reply,
    Stage,
    Status,
    Stop,
)
from logitline_protocol.validation import refusal

Input = Hello | Begin | Stop | Flush | Load | Stage | Attach | Detach | ProtocolError
# It runs in another thread, and gives what the engine's thread has to do next.
Reading = Callable[[], Callable[[], None]]
_Read = TypeVar("_Read")

_FEATURE_OF = {Flush: "flush", Load: "load", Stage: "stage", Attach: "adapters"}


class _Staged(NamedTuple):
    connection: int
    keys: tuple[str, str]  # of the LOAD that it is for
    weights: object


class Dispatcher:
    def __init__(
        self, engine: HostedEngine, aside: Callable[[Reading], None] = lambda read: read()()
    ) -> None:
        """`aside` takes readings, and does them one after another."""
        self._engine, self._aside = engine, aside
        self.readings = 0
        self._attached = Attached(cast(AdaptableEngine, engine))
        self._staged: _Staged | None = None
        self._numbers = itertools.count()
        # For each connection past its HELLO: its open slots, and the engine's number for each.
        self._slots: dict[int, dict[int, int]] = {}
        self._owners: dict[int, tuple[int, int]] = {}
        # By connection and slot, the BGENs that wait behind a LOAD.
        self._held: dict[tuple[int, int], Begin] = {}
        self._loads: list[tuple[int, Load]] = []
        self._loading = False
        self._backlog = Backlog()
        self._outbox: defaultdict[int, list[Reply]] = defaultdict(list)

    @property
    def busy(self) -> bool:
        return self._engine.busy or bool(self._backlog) or self._can_load

    def status(self) -> Status:
        """Safe in any thread."""
        status = self._engine.status()
        held, loading = len(self._held), int(self._loading or bool(self._loads and self.readings))
        return replace(status, waiting=status.waiting + held, loading=max(status.loading, loading))

    def take_replies(self) -> dict[int, list[Reply]]:
        """By connection. A BYE is the last line of its list."""
        replies, self._outbox = self._outbox, defaultdict(list)
        return replies

    def handle(self, connection: int, command: Input) -> None:
        replies = self._outbox.get(connection)
        if replies and isinstance(replies[-1], Bye):
            return
        match command:
            case Hello(version) if version != VERSION:
                self._dismiss(connection, f"this engine speaks version {VERSION}")
            case Hello():
                self._slots.setdefault(connection, {})
                self._outbox[connection].append(self._engine.ready)
            case ProtocolError() if not isinstance(command, BeginError):
                self._dismiss(connection, str(command))
            case _ if connection not in self._slots:
                self._dismiss(connection, "HELLO must come first")
            case Begin(slot=slot) | BeginError(slot=slot) if self._is_open(connection, slot):
                self._dismiss(connection, f"slot {slot} is already open")
            case BeginError():
                self._outbox[connection].append(Error(command.slot, "invalid", str(command)))
            case Begin() if self._loads:
                self._held[connection, command.slot] = command
            case Begin():
                self._begin(connection, command)
            case Stop(slot):
                self._stop(connection, slot)
            case Detach(digest):
                self._attached.let_go(connection, digest)
            case Flush() | Load() | Stage() | Attach():
                self._administer(connection, command)

    def advance(self) -> None:
        """One step of the engine or, once it is idle, one LOAD."""
        if self._engine.busy or self._backlog:
            self._step()
        elif self._can_load:
            self._load(*self._loads.pop(0))
        if self._held and not self._loads:
            held, self._held = self._held, {}
            for (connection, _), begin in held.items():
                self._begin(connection, begin)

    def forget(self, connection: int) -> None:
        """Cancel the work of a router that has gone. A LOAD that it asked for still happens."""
        for number in self._slots.pop(connection, {}).values():
            del self._owners[number]
            self._engine.stop(number)
        self._held = {key: begin for key, begin in self._held.items() if key[0] != connection}
        self._attached.forget(connection)
        self._unstage(connection)

    def drain(self) -> None:
        """Hand every slot back, so that routers resume them elsewhere."""
        text = "the engine is shutting down"
        for connection, slot in [*self._owners.values(), *self._held]:
            self._outbox[connection].append(Error(slot, "draining", text))
        for connection, load in self._loads:
            self._tell(connection, Fail(load.number, text))
        for connection in list(self._slots):
            self._dismiss(connection, text)

    @property
    def _can_load(self) -> bool:
        """Weights are not read beside another reading, but a switch need not wait for one."""
        return bool(self._loads) and (not self.readings or self._is_staged(self._loads[0][1]))

    def _is_staged(self, load: Load) -> bool:
        return self._staged is not None and self._staged.keys == (load.model, load.weight_version)

    def _administer(self, connection: int, command: Flush | Load | Stage | Attach) -> None:
        number = command.number
        if (feature := _FEATURE_OF[type(command)]) not in self._engine.ready.features:
            self._tell(connection, Fail(number, f"this engine lacks the feature '{feature}'"))
        elif isinstance(command, Flush):
            self._engine.flush()
            self._tell(connection, Ok(number))
        elif isinstance(command, Load):
            self._loads.append((connection, command))
        elif isinstance(command, Attach):
            read_adapter = partial(cast(AdaptableEngine, self._engine).read_adapter, command.path)
            self._read(connection, number, read_adapter, partial(self._attach, connection, number))
        else:
            self._staged = None  # which makes room
            stage = partial(cast(StagingEngine, self._engine).stage, command.model)
            self._read(
                connection,
                number,
                stage if command.model else object,
                partial(self._stage, connection, command),
            )

    def _read(
        self, connection: int, number: int, read: Callable[[], _Read], take: Callable[[_Read], Ok]
    ) -> None:
        def reading() -> Callable[[], None]:
            try:
                return partial(finish, partial(take, read()))
            except LoadError as error:
                return partial(finish, partial(Fail, number, str(error)))

        def finish(answer: Callable[[], Ok | Fail]) -> None:
            self.readings -= 1
            try:
                if connection in self._slots:
                    self._tell(connection, answer())
            except LoadError as error:
                self._tell(connection, Fail(number, str(error)))

        self.readings += 1
        self._aside(reading)

    def _attach(self, connection: int, number: int, adapter: ReadAdapter) -> Ok:
        self._attached.hold(connection, adapter)
        return Ok(number, adapter.digest)

    def _stage(self, connection: int, stage: Stage, weights: object) -> Ok:
        self._staged = (
            _Staged(connection, (stage.model, stage.weight_version), weights) if stage.model else None
        )
        return Ok(stage.number)

    def _unstage(self, connection: int) -> None:
        if self._staged and self._staged.connection == connection:
            self._staged = None

    def _is_open(self, connection: int, slot: int) -> bool:
        return slot in self._slots[connection] or (connection, slot) in self._held

    def _begin(self, connection: int, begin: Begin) -> None:
        if error := refusal(self._engine.ready, begin):
            self._outbox[connection].append(error)
            return
        number, adapter = next(self._numbers), begin.params.adapter
        if adapter:
            if not self._attached.holds(connection, adapter):
                self._tell(connection, Error(begin.slot, "invalid", "adapter: it is not attached"))
                return
            self._attached.open(number, adapter)
        self._slots[connection][begin.slot] = number
        self._owners[number] = connection, begin.slot
        self._engine.begin(Begin(number, begin.max_new, begin.ids, begin.params))

    def _stop(self, connection: int, slot: int) -> None:
        if self._held.pop((connection, slot), None):
            self._outbox[connection].append(Done(slot, "cancel"))
        elif slot in self._slots[connection]:
            self._engine.stop(self._slots[connection][slot])

    def _step(self) -> None:
        for line in self._backlog.exchange(self._engine.step() if self._engine.busy else []):
            number, ends = line.slot, isinstance(line, (Done, Error))
            if ends:
                self._attached.close(number)
            if owner := self._owners.get(number):
                connection, line.slot = owner
                self._outbox[connection].append(line)
                if ends:
                    del self._owners[number], self._slots[connection][line.slot]

    def _load(self, connection: int, load: Load) -> None:
        self._loading = True
        staged, self._staged = self._staged if self._is_staged(load) else None, None
        try:
            if staged:
                cast(StagingEngine, self._engine).switch(staged.weights, load.weight_version)
            else:
                self._engine.load(load.model, load.weight_version)
        except LoadError as error:
            self._tell(connection, Fail(load.number, str(error)))
        else:
            for other in self._slots:
                self._outbox[other].append(self._engine.ready)
            self._tell(connection, Ok(load.number))
        finally:
            self._loading = False

    def _tell(self, connection: int, reply: Reply) -> None:
        if connection in self._slots:
            self._outbox[connection].append(reply)

    def _dismiss(self, connection: int, reason: str) -> None:
        self.forget(connection)
        self._outbox[connection].append(Bye(reason))
