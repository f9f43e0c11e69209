"""One connection to one replica, from its READY to its end. A new one starts with nothing."""

import asyncio
import itertools
import math
import time
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol, get_args

from logitline.config import ReplicaGroup
from logitline.fleet.replicas.liveness import Liveness
from logitline.fleet.replicas.outbox import Outbox
from logitline.fleet.rules.declared import narrowed
from logitline.fleet.rules.phases import CONNECTION, ConnectionPhase, Life
from logitline.fleet.rules.routing import PrefixMemory
from logitline.fleet.rules.sequence import TrackedSequence
from logitline.fleet.rules.specs import Spec
from logitline_protocol.codec import ProtocolError
from logitline_protocol.lines import (
    Attach,
    Bye,
    Detach,
    Done,
    Error,
    Fail,
    Flush,
    Load,
    Ok,
    Ping,
    Pong,
    Ready,
    SlotLine,
    Stage,
    Status,
    Stop,
)
from logitline_protocol.links import Link, LinkClosed
from logitline_protocol.slot import SlotState

_SLOT_LINES = frozenset(get_args(SlotLine))
_GONE = (ConnectionPhase.LEAVING, ConnectionPhase.CLOSED)


class Owner(Protocol):
    """The request that a slot works for."""

    deaths: int

    def receive(
        self, source: "Connection", sequence: TrackedSequence, line: SlotLine, now: float
    ) -> None: ...

    def lose(self, source: "Connection", sequences: list[TrackedSequence], fault: str | None) -> None: ...


class Watcher(Protocol):
    def slots_freed(self) -> None: ...

    def redeclared(self, connection: "Connection", before: Ready) -> None: ...


@dataclass(slots=True)
class Slot:
    state: SlotState
    owner: Owner | None  # None once nobody wants its lines; it stays open until the engine ends it
    sequence: TrackedSequence
    work: int


class Connection:
    def __init__(self, spec: Spec, link: Link, ready: Ready, group: ReplicaGroup, watcher: Watcher) -> None:
        self.name = spec.name
        # Replicas of one kind give the same weights the same fingerprint.
        self.kind: Hashable = spec.address, group.command, spec.gpus, group.dtype
        self.declared = ready  # `ready` is what the config leaves of it
        self.slots: dict[int, Slot] = {}
        self.adapters: set[str] = set()  # the digests that it holds for this router
        self.work = 0
        self.served = 0
        self.last_chosen = 0
        self.prefixes = PrefixMemory()
        self.status = Status()
        self.liveness = Liveness()
        self.life = Life(CONNECTION)
        self._link = link
        self._watcher = watcher
        self._numbers = itertools.count()
        self._outbox = Outbox(link)
        self._answers: dict[int, asyncio.Future[Ok | str]] = {}
        self._doubtful = False  # it has refused the fingerprint that it declared, so a READY is on its way
        self.narrow(group)

    def narrow(self, group: ReplicaGroup) -> None:
        self._group = group
        self.ready = narrowed(self.declared, group)
        self.lanes = max(self.ready.slots, 1)
        # Enough that it never idles between two messages. The rest wait in the router, for whoever is free.
        self._window = max(2 * self.ready.slots, 1) if self.ready.slots == self.declared.slots else self.lanes

    @property
    def has_room(self) -> bool:
        return len(self.slots) < self._window and not (self.leaving or self._doubtful)

    @property
    def serving(self) -> bool:
        """Whether it takes new requests."""
        return self.life.phase is ConnectionPhase.SERVING

    @property
    def outdated(self) -> bool:
        return self.life.phase is ConnectionPhase.OUTDATED

    @property
    def staying(self) -> bool:
        """Whether updates and flushes concern it."""
        return self.serving or self.outdated

    @property
    def leaving(self) -> bool:
        """Whether it takes not even the sequences of a started request."""
        return self.life.phase in _GONE

    def begin(self, owner: Owner, sequence: TrackedSequence, work: int) -> int:
        number = next(self._numbers)
        begin = sequence.remainder(number, self.ready.fingerprint, self.ready.ctx)
        self.slots[number] = Slot(
            SlotState(begin, self.declared.vocab, math.prod(self.declared.routing)), owner, sequence, work
        )
        self.work += work
        if "share" in self.declared.features:
            self._outbox.lend(begin, owner)
        else:
            self._outbox.send(begin)
        return number

    def stop(self, number: int) -> None:
        self._outbox.send(Stop(number))

    def disown(self, number: int) -> None:
        self.slots[number].owner = None
        self.stop(number)

    def release(self, owner: Owner) -> None:
        """Let the engine forget the values that this request's sequences share."""
        self._outbox.release(owner)

    def ping(self) -> None:
        self._outbox.send(Ping(next(self._numbers)))

    # These four give what went wrong, if anything.

    async def flush(self) -> str | None:
        self.prefixes = PrefixMemory()
        return _problem(await self._ask(Flush(next(self._numbers))))

    async def stage(self, model: str, weight_version: str) -> str | None:
        return _problem(await self._ask(Stage(next(self._numbers), model, weight_version)))

    async def load(self, model: str, weight_version: str) -> str | None:
        answer = await self._ask(Load(next(self._numbers), model, weight_version))
        if isinstance(answer, Ok) and self.ready.weight_version != weight_version:
            return f"it answered OK, but declares the weight version {self.ready.weight_version!r}"
        return _problem(answer)

    async def attach(self, path: str) -> tuple[str, str | None]:
        """After the adapter's digest."""
        answer = await self._ask(Attach(next(self._numbers), path))
        if isinstance(answer, str):
            return "", answer
        return answer.adapter, None if answer.adapter else "it answered OK without a digest"

    def detach(self, digest: str) -> None:
        self.adapters.remove(digest)
        self._outbox.send(Detach(digest))

    async def listen(self) -> None:
        """Read until the connection is over. Raises LinkClosed or ProtocolError."""
        while True:
            replies = await self._link.receive()
            if self.life.phase is ConnectionPhase.CLOSED:
                return
            now, freed = time.monotonic(), False
            self.liveness.heard()
            for reply in replies:
                if type(reply) in _SLOT_LINES:
                    freed |= self._take_line(reply, now)  # type: ignore[arg-type]
                elif isinstance(reply, Bye):
                    raise LinkClosed(reply.text or "the engine said BYE")
                elif isinstance(reply, (Pong, Ready, Ok, Fail)):
                    freed |= self._take_notice(reply)
            if freed:
                self._watcher.slots_freed()
            await asyncio.sleep(0)  # a link with messages waiting would never let the readers run

    def close(self, fault: str | None) -> None:
        """Hand every open sequence back to its request. A fault counts against those."""
        self.life.enter(ConnectionPhase.CLOSED)
        self._outbox.clear()
        self._link.close()
        lost: dict[Owner, list[TrackedSequence]] = {}
        for slot in self.slots.values():
            if slot.owner is not None:
                lost.setdefault(slot.owner, []).append(slot.sequence)
        self.slots.clear()
        self.work = 0
        for owner, sequences in reversed(lost.items()):  # each goes to the front of the queue
            owner.lose(self, sequences, fault)
        for answer in self._answers.values():
            if not answer.done():
                answer.set_result(fault or "it has shut down")

    def _take_line(self, line: SlotLine, now: float) -> bool:
        slot = self.slots.get(line.slot)
        if slot is None:
            raise ProtocolError(f"a line for slot {line.slot}, which is not open")
        slot.state.accept(line)
        self.liveness.progressed()
        if type(line) is Done or type(line) is Error:
            del self.slots[line.slot]
            self.work -= slot.work
            if isinstance(line, Done):
                self.served += 1
            elif line.code == "draining":
                self.life.enter(ConnectionPhase.LEAVING)
            elif line.code == "version":
                self._doubtful = True
        if slot.owner is not None:
            slot.owner.receive(self, slot.sequence, line, now)
        return slot.state.ended

    def _take_notice(self, notice: Pong | Ready | Ok | Fail) -> bool:
        was_doubtful, self._doubtful = self._doubtful, False
        if isinstance(notice, Pong):
            self.status = notice.status
            self.liveness.ponged(notice.status)
        elif isinstance(notice, Ready):
            before, self.declared = self.ready, notice
            self.prefixes = PrefixMemory()
            self.narrow(self._group)
            self._watcher.redeclared(self, before)
        else:
            if isinstance(notice, Ok) and notice.adapter:
                self.adapters.add(notice.adapter)
            if (answer := self._answers.get(notice.number)) and not answer.done():
                answer.set_result(notice if isinstance(notice, Ok) else notice.text or "it gave no reason")
        return was_doubtful

    async def _ask(self, command: Flush | Stage | Load | Attach) -> Ok | str:
        if self.life.phase is ConnectionPhase.CLOSED:
            return "it has shut down"
        answer: asyncio.Future[Ok | str] = asyncio.get_running_loop().create_future()
        self._answers[command.number] = answer
        self._outbox.send(command)
        try:
            return await answer
        finally:
            del self._answers[command.number]


def _problem(answer: Ok | str) -> str | None:
    return answer if isinstance(answer, str) else None
