"""The life of one request inside the fleet: its lines, its failovers and its end."""

import time
from collections.abc import Mapping
from functools import cached_property
from typing import Protocol

from msgspec.structs import replace

from logitline.config import FleetSettings
from logitline.errors import REPLICA_FAILURE, RequestError
from logitline.fleet.replicas.connection import Connection
from logitline.fleet.requests.ticket import Ticket
from logitline.fleet.rules.binding import Adapter, Binding
from logitline.fleet.rules.declared import Needs
from logitline.fleet.rules.phases import ERRAND, ErrandPhase, Life
from logitline.fleet.rules.prompts import distinct_tokens, group_numbers
from logitline.fleet.rules.routing import Trail
from logitline.fleet.rules.sequence import TrackedSequence
from logitline.metrics import Metrics
from logitline_protocol.lines import RETRYABLE, Begin, Done, Error, Live, Ready, SlotLine, Token

MAX_DEATHS = 3


class Desk(Protocol):
    """Where an errand waits for a replica."""

    settings: FleetSettings
    metrics: Metrics
    adapters: dict[str, Adapter]

    def requeue(self, errand: "Errand") -> None: ...

    def dequeue(self, errand: "Errand") -> None: ...

    def forget(self, errand: "Errand") -> None: ...

    def place_waiting(self) -> None: ...


class Errand:
    def __init__(
        self, begins: list[Begin], desk: Desk, open_ended: bool, adapters: Mapping[str, Adapter]
    ) -> None:
        self.life = Life(ERRAND)
        self.ticket = Ticket(self)
        self.needs = Needs(begins, open_ended)
        self.admitted = time.monotonic()
        self.pending: dict[int, list[TrackedSequence]] = {}  # by prompt
        self.bound_to: Ready | None = None  # once started, it runs only on replicas equal to this one
        self.adapters = adapters  # by name; they too stay once it has started
        self.deaths = 0  # the most that any of its sequences has seen
        self.avoid: Connection | None = None
        self.stranded = 0.0  # seconds that no replica for it has been up
        self.placed = 0
        self.slots_on: dict[Connection, int] = {}  # each of these has its shared values, also at 0
        self._desk = desk
        self._sequences = list(map(TrackedSequence, begins))
        self._prompt_of = group_numbers(begins)
        self._running: dict[TrackedSequence, tuple[Connection, int]] = {}
        self._open = len(begins)
        self._last_message = 0.0
        self._has_lines = self._has_token = False
        for sequence in self._sequences:
            self._wait(sequence)
        if adapters:
            self._name_digests()

    @cached_property
    def trail(self) -> Trail:
        return Trail()

    @cached_property
    def tokens(self) -> int:
        """What it counts for in the queue."""
        prompts = dict(zip(self._prompt_of, self._sequences, strict=True))
        return distinct_tokens(sequence.begin.ids for sequence in prompts.values())

    @property
    def waiting(self) -> bool:
        return self.life.phase is ErrandPhase.WAITING

    @property
    def ended(self) -> bool:
        return self.life.phase is ErrandPhase.ENDED

    def start(self, connection: Connection, sequence: TrackedSequence, work: int) -> None:
        if self.waiting:
            self._bind(connection.ready)
        self.slots_on[connection] = self.slots_on.get(connection, 0) + 1
        self._running[sequence] = connection, connection.begin(self, sequence, work)

    # What a trainer does.

    @property
    def can_change_weights(self) -> bool:
        if self.bound_to is None:
            return True
        if not self._has_lines:  # A search would start again at each update, and might never end.
            return not any(each.begin.params.beams for each in self._sequences)
        return "exact" in self.bound_to.features and all(each.can_change_weights for each in self._sequences)

    def keep(self) -> None:
        """Give the slots up, to compute its context anew and go on under the weights of that time."""
        self.bound_to = None
        for name in self.adapters:
            if current := self._desk.adapters.get(name):
                self.follow(current)
        if self.life.phase is ErrandPhase.STARTED:
            self.life.enter(ErrandPhase.WAITING)
            self._desk.requeue(self)
            self._give_slots_up()

    def follow(self, adapter: Adapter) -> None:
        """The name has been loaded anew."""
        if self.bound_to is None and self.adapters.get(adapter.name, adapter) != adapter:
            self.adapters = {**self.adapters, adapter.name: adapter}
            self._name_digests()

    # What replicas do.

    def receive(self, source: Connection, sequence: TrackedSequence, line: SlotLine, now: float) -> None:
        if type(line) is Error:
            self._refused(source, sequence, line)
        elif type(line) is Done:
            if line.reason == "cancel" and not sequence.stopped:
                self.lose(source, [sequence], "it cancelled a sequence unasked")
                return
            self._vacate(sequence)
            if sequence.is_cut_short(line):
                self._wait(sequence)
                self._desk.requeue(self)
            else:
                self._end(sequence, line)
        else:
            unread = self.ticket.unread
            if now != self._last_message:
                self._last_message = now
                if unread and self.ticket.backlog() > self._desk.settings.max_unread_lines:
                    self._park()
                    return
            if type(line) is Token or type(line) is Live:
                self._time(sequence, now)
            sequence.take(line, unread)
            if unread:
                self._has_lines = True
                self.ticket.wake()

    def lose(self, source: Connection, sequences: list[TrackedSequence], fault: str | None) -> None:
        """These sequences' slots have ended without a DONE."""
        for sequence in sequences:
            self._vacate(sequence)
        for sequence in sequences:
            self._reopen(sequence, source, fault)
        if all(sequence.ended for sequence in sequences):
            return
        if not (self._has_lines or self._running):
            self.life.enter(ErrandPhase.WAITING)
            self.bound_to = None
        self.avoid = source
        self._desk.metrics.failovers += 1
        self._desk.requeue(self)

    # What the ticket's holder does.

    def stop(self, index: int) -> None:
        if self.ended or (sequence := self._sequences[index]).ended or sequence.stopped:
            return
        sequence.stopped = True
        if sequence in self._running:
            connection, slot = self._running[sequence]
            connection.stop(slot)
        else:
            self._end(sequence, Done(index, "cancel"))

    def abort(self) -> None:
        if not self.ended:
            for sequence in self._sequences:
                if not sequence.ended:
                    sequence.stopped = True
                    sequence.take(Done(0, "cancel"), self.ticket.unread)
            self.close()

    def close(self) -> None:
        if not self.ended:
            self._desk.metrics.cancelled += 1
            self._finish(None)

    def caught_up(self) -> None:
        if self.life.phase is ErrandPhase.PARKED:
            self.life.enter(ErrandPhase.STARTED if self.bound_to else ErrandPhase.WAITING)
            self._desk.requeue(self)
            self._desk.place_waiting()

    def fail(self, error: RequestError) -> None:
        if not self.ended:
            self._desk.metrics.failed += 1
            self._finish(error)

    def _bind(self, ready: Ready) -> None:
        self.life.enter(ErrandPhase.STARTED)
        self.bound_to = ready
        binding = Binding(ready.weight_version, ready.fingerprint, self.adapters)
        bindings = self.ticket.bindings
        if not self._has_lines:
            bindings[:] = [binding]
        elif binding != replace(bindings[-1], starts=()):
            bindings.append(replace(binding, starts=[len(each.output) for each in self._sequences]))

    def _name_digests(self) -> None:
        for each in self._sequences:
            if each.adapter:
                params = replace(each.begin.params, adapter=self.adapters[each.adapter].digest)
                each.begin = replace(each.begin, params=params)

    def _refused(self, source: Connection, sequence: TrackedSequence, error: Error) -> None:
        if error.code in RETRYABLE or sequence.stopped:
            self.lose(source, [sequence], error.text if error.code == "internal" else None)
        else:
            self._vacate(sequence)
            self.fail(RequestError(error.text, code=error.code))

    def _reopen(self, sequence: TrackedSequence, source: Connection, fault: str | None) -> None:
        """Let an interrupted sequence wait for another slot, unless it is complete or cannot go on."""
        if sequence.ended:
            return
        if (done := sequence.interrupt()) is not None:
            self._end(sequence, done)
            return
        sequence.deaths += fault is not None
        self.deaths = max(self.deaths, sequence.deaths)
        if sequence.deaths >= MAX_DEATHS:
            text = (
                f"Replicas failed {MAX_DEATHS} times while they served this request; the last time, {fault}."
            )
            self.fail(RequestError(text, status=502, code=REPLICA_FAILURE))
        elif sequence.has_delivered and "exact" not in source.ready.features:
            text = "The reply was interrupted, and its replica is not exact, so it cannot be resumed."
            self.fail(RequestError(text, status=502, code=REPLICA_FAILURE))
        else:
            self._wait(sequence)

    def _vacate(self, sequence: TrackedSequence) -> None:
        self.slots_on[self._running.pop(sequence)[0]] -= 1

    def _wait(self, sequence: TrackedSequence) -> None:
        self.pending.setdefault(self._prompt_of[sequence.begin.slot], []).append(sequence)

    def _park(self) -> None:
        """Give the slots up until the reader is back. Exactness makes that lossless."""
        self.life.enter(ErrandPhase.PARKED)
        self._desk.dequeue(self)
        self._give_slots_up()

    def _give_slots_up(self) -> None:
        for sequence, (source, _) in self._release().items():
            self._reopen(sequence, source, None)

    def _release(self) -> dict[TrackedSequence, tuple[Connection, int]]:
        running, self._running = self._running, {}
        for connection, slot in running.values():
            connection.disown(slot)
        while self.slots_on:
            self.slots_on.popitem()[0].release(self)
        return running

    def _time(self, sequence: TrackedSequence, now: float) -> None:
        if not self._has_token:
            self._has_token = True
            self._desk.metrics.time_to_first_token.observe(now - self.admitted)
        elif sequence.last_step and now != sequence.last_step:
            self._desk.metrics.inter_token_latency.observe(now - sequence.last_step)
        sequence.last_step = now

    def _end(self, sequence: TrackedSequence, done: Done) -> None:
        sequence.take(done, self.ticket.unread)
        self._has_lines = True
        metrics = self._desk.metrics
        metrics.prompt_tokens += len(sequence.begin.ids)
        metrics.cached_tokens += done.cached
        metrics.generated_tokens += done.generated
        self._open -= 1
        self.ticket.wake()
        if not self._open:
            metrics.completed += 1
            self._finish(None)

    def _finish(self, failure: RequestError | None) -> None:
        self.life.enter(ErrandPhase.ENDED)
        self._release()
        for sequence in self._sequences:
            sequence.ended = True
        self.pending = {}
        self._desk.forget(self)
        self.ticket.finish(failure)
