"""The router's queue, and the placing of its requests on replicas that have room."""

import asyncio
import itertools
import sys
import time
from collections import OrderedDict
from collections.abc import Callable

from logitline.config import FleetSettings
from logitline.errors import RequestError
from logitline.fleet.replicas.connection import Connection
from logitline.fleet.requests.errand import MAX_DEATHS, Errand
from logitline.fleet.rules import routing
from logitline.fleet.rules.binding import Adapter
from logitline.fleet.rules.declared import same_weights, unavailable
from logitline.fleet.rules.phases import UPDATE, ErrandPhase, Life, UpdatePhase
from logitline.fleet.rules.sequence import TrackedSequence
from logitline.metrics import Metrics
from logitline_protocol.lines import Ready

_TURN = 32  # prompts of one request that are placed before the requests behind it have a turn
_SPARED = 8  # one in so many slots
_POLL_SECONDS = 0.005
_SERVING = (UpdatePhase.IDLE, UpdatePhase.STAGING)


class Placer:
    """Whenever room appears, waiting errands are placed at once. So a new one jumps no queue."""

    def __init__(self, settings: FleetSettings, metrics: Metrics) -> None:
        self.settings = settings
        self.metrics = metrics
        self.connections: list[Connection] = []
        self.declarations: set[Ready] = set()  # also of replicas that are down
        self.adapters: dict[str, Adapter] = {}
        self.errands: dict[Errand, None] = {}
        self.queue: OrderedDict[Errand, None] = OrderedDict()
        self.queued_tokens = 0
        self.paused = False  # by an administrator
        self.update = Life(UPDATE)  # which the Updater moves
        self._choices = itertools.count(1)

    def could_serve(self, errand: Errand) -> bool:
        """Whether a connected replica declares all that it needs."""
        return any(errand.needs.allow(each.ready, self.declarations) for each in self.connections)

    def admit(self, errand: Errand) -> None:
        while errand.pending and self._place_next(errand):
            pass
        if errand.pending:
            if errand.waiting and self._is_full(errand):
                self.metrics.refused += 1
                text = "The server's queue is full. Try again shortly."
                raise RequestError(text, status=429, code="queue_full", retry_after=1)
            self._enqueue(errand)
        self.errands[errand] = None

    def requeue(self, errand: Errand) -> None:
        self._enqueue(errand)
        self.queue.move_to_end(errand, last=False)

    def dequeue(self, errand: Errand) -> None:
        if errand in self.queue:
            del self.queue[errand]
            self.queued_tokens -= errand.tokens

    def forget(self, errand: Errand) -> None:
        self.dequeue(errand)
        self.errands.pop(errand, None)

    def place_waiting(self) -> None:
        again = True
        while again:
            again = False
            for errand in list(self.queue):
                if not any(connection.has_room for connection in self.connections):
                    return
                while errand.pending and self._place_next(errand):
                    if errand.placed % _TURN == 0:
                        self.queue.move_to_end(errand)
                        again = True
                        break
                if not errand.pending:
                    self.dequeue(errand)

    def abort_all(self) -> None:
        for errand in list(self.errands):
            errand.abort()

    def keep_all(self) -> None:
        """From the last, since each goes to the front of the queue."""
        for errand in reversed(list(self.errands)):
            if errand.bound_to is not None and errand.can_change_weights:
                errand.keep()

    async def wait_while(self, busy: Callable[[Errand], bool]) -> None:
        """Until that holds for no request that has started."""
        while any(each.life.phase is ErrandPhase.STARTED and busy(each) for each in self.errands):
            await asyncio.sleep(_POLL_SECONDS)

    def expire(self, seconds: float, weight_version: str) -> None:
        """Let time pass for the errands that no connected replica can serve."""
        for errand in list(self.queue):
            if self._is_held(errand) or self._suitable(errand, next(iter(errand.pending.values()), [])):
                errand.stranded = 0.0
                continue
            errand.stranded += seconds
            if errand.bound_to is not None and errand.bound_to.weight_version != weight_version:
                text = "The weights were updated before this request could finish."
                errand.fail(RequestError(text, status=503, code="weights_changed", retry_after=1))
            elif errand.stranded > self.settings.replica_wait_seconds:
                errand.fail(unavailable())

    def _enqueue(self, errand: Errand) -> None:
        if errand not in self.queue:
            self.queue[errand] = None
            self.queued_tokens += errand.tokens

    def _is_full(self, errand: Errand) -> bool:
        if len(self.queue) >= self.settings.max_queued_requests:
            return True
        # Alone, any request may wait: trying again would not make it smaller.
        return bool(self.queue) and self.queued_tokens + errand.tokens > self.settings.max_queued_tokens

    def _is_held(self, errand: Errand) -> bool:
        return (self.paused or self.update.phase not in _SERVING) and errand.waiting

    def _place_next(self, errand: Errand) -> bool:
        if self._is_held(errand):
            return False
        prompt = next(iter(errand.pending))
        sequences = [sequence for sequence in errand.pending[prompt] if not sequence.ended]
        if sequences:
            candidates = self._candidates(errand, sequences)
            if not candidates:
                return False
            sequences = self._place(errand, sequences, candidates)
        if sequences:
            errand.pending[prompt] = sequences
        else:
            del errand.pending[prompt]
        return True

    def _place(
        self, errand: Errand, sequences: list[TrackedSequence], candidates: list[Connection]
    ) -> list[TrackedSequence]:
        """Returns the sequences that the chosen replica had no room for."""
        first = sequences[0].begin
        prefill, blocks = len(first.ids), []
        if self.settings.routing == "prefix" and len(self.connections) > 1:
            errand.trail.advance(first)
            blocks = errand.trail.blocks
        chosen = routing.choose(candidates, prefill, blocks)
        chosen.last_chosen = next(self._choices)
        if blocks:
            prefill -= chosen.prefixes.known_tokens(blocks)
            chosen.prefixes.remember(blocks, errand.trail.reused)
        if not errand.placed:
            self.metrics.queue_time.observe(time.monotonic() - errand.admitted)
        errand.placed += 1
        room = _room_for(errand, chosen)
        for sequence in sequences[:room]:
            errand.start(chosen, sequence, prefill + routing.decode_work(sequence.begin))
            prefill = 0
        return sequences[room:]

    def _suitable(self, errand: Errand, sequences: list[TrackedSequence]) -> list[Connection]:
        """The replicas that could serve these sequences of the errand, given room."""
        length, resumes = 0, False
        for sequence in sequences:
            if not sequence.ended:
                length, resumes = max(length, sequence.length), resumes or sequence.has_delivered
        suitable = [
            each for each in self.connections if length <= each.ready.ctx and self._suits(errand, each)
        ]
        if resumes:
            return [connection for connection in suitable if "exact" in connection.ready.features]
        return suitable

    def _candidates(self, errand: Errand, sequences: list[TrackedSequence]) -> list[Connection]:
        suitable = self._suitable(errand, sequences)
        if errand.bound_to is not None:
            suitable = [connection for connection in suitable if connection.serving] or suitable
        if errand.avoid is not None:
            suitable = [connection for connection in suitable if connection is not errand.avoid] or suitable
        return [
            connection
            for connection in suitable
            if connection.has_room
            and _room_for(errand, connection) > 0
            and not (errand.deaths and _would_endanger(errand, connection))
        ]

    def _suits(self, errand: Errand, connection: Connection) -> bool:
        if errand.bound_to is None:
            takes = connection.serving
        else:  # A started request may finish on a replica that takes no new ones.
            takes = not connection.leaving and same_weights(connection.ready, errand.bound_to)
        if errand.adapters and not all(
            each.digest in connection.adapters for each in errand.adapters.values()
        ):
            return False
        return takes and errand.needs.allow(connection.ready, self.declarations)


def _room_for(errand: Errand, connection: Connection) -> int:
    """One request leaves a share of a replica's slots free, or all others would have to wait for its end."""
    spared = connection.lanes // _SPARED
    return connection.lanes - spared - errand.slots_on.get(connection, 0) if spared else sys.maxsize


def _would_endanger(errand: Errand, connection: Connection) -> bool:
    """Keep a request with one life left away from all other suspects, so that only a killer fails."""
    others = (slot.owner for slot in connection.slots.values() if slot.owner is not errand)
    return any(
        other and other.deaths and max(errand.deaths, other.deaths) == MAX_DEATHS - 1 for other in others
    )
