"""The router's queue, and the placing of its requests on replicas that have room."""

import itertools
import sys
import time
from collections import OrderedDict

from logitline.config import FleetSettings
from logitline.errors import RequestError
from logitline.fleet import routing
from logitline.fleet.connection import Connection
from logitline.fleet.declared import same_weights
from logitline.fleet.job import MAX_DEATHS, Job
from logitline.fleet.phases import UPDATE, Life, UpdatePhase
from logitline.fleet.sequence import Sequence
from logitline.metrics import Metrics
from logitline_protocol.lines import Ready

_TURN = 32  # prompts of one request that are placed before the requests behind it have a turn
_SPARED = 8  # one in so many slots


class Dispatcher:
    """Whenever room appears, waiting jobs are placed at once. So a new job that finds room jumps no queue."""

    def __init__(self, settings: FleetSettings, metrics: Metrics) -> None:
        self.settings = settings
        self.metrics = metrics
        self.connections: list[Connection] = []
        self.declarations: set[Ready] = set()  # also of replicas that are down
        self.jobs: dict[Job, None] = {}
        self.queue: OrderedDict[Job, None] = OrderedDict()
        self.queued_tokens = 0
        self.paused = False  # by an administrator
        self.update = Life(UPDATE)  # which the Updater moves
        self._choices = itertools.count(1)

    def admit(self, job: Job) -> None:
        while job.pending and self._place_next(job):
            pass
        if job.pending:
            if job.waiting and self._is_full(job):
                self.metrics.refused.inc()
                text = "The server's queue is full. Try again shortly."
                raise RequestError(text, status=429, code="queue_full", retry_after=1)
            self._enqueue(job)
        self.jobs[job] = None

    def requeue(self, job: Job) -> None:
        self._enqueue(job)
        self.queue.move_to_end(job, last=False)

    def dequeue(self, job: Job) -> None:
        if job in self.queue:
            del self.queue[job]
            self.queued_tokens -= job.tokens

    def forget(self, job: Job) -> None:
        self.dequeue(job)
        self.jobs.pop(job, None)

    def place_waiting(self) -> None:
        again = True
        while again:
            again = False
            for job in list(self.queue):
                if not any(connection.has_room for connection in self.connections):
                    return
                while job.pending and self._place_next(job):
                    if job.placed % _TURN == 0:
                        self.queue.move_to_end(job)
                        again = True
                        break
                if not job.pending:
                    self.dequeue(job)

    def expire(self, seconds: float, weight_version: str) -> None:
        """Let time pass for the jobs that no connected replica can serve."""
        for job in list(self.queue):
            if self._is_held(job) or self._suitable(job, next(iter(job.pending.values()), [])):
                job.stranded = 0.0
                continue
            job.stranded += seconds
            if job.bound_to is not None and job.bound_to.weight_version != weight_version:
                text = "The weights were updated before this request could finish."
                job.fail(RequestError(text, status=503, code="weights_changed", retry_after=1))
            elif job.stranded > self.settings.replica_wait_seconds:
                job.fail(unavailable())

    def _enqueue(self, job: Job) -> None:
        if job not in self.queue:
            self.queue[job] = None
            self.queued_tokens += job.tokens

    def _is_full(self, job: Job) -> bool:
        if len(self.queue) >= self.settings.max_queued_requests:
            return True
        # Alone, any request may wait: trying again would not make it smaller.
        return bool(self.queue) and self.queued_tokens + job.tokens > self.settings.max_queued_tokens

    def _is_held(self, job: Job) -> bool:
        return job.waiting and (self.paused or self.update.phase is not UpdatePhase.IDLE)

    def _place_next(self, job: Job) -> bool:
        if self._is_held(job):
            return False
        prompt = next(iter(job.pending))
        sequences = [sequence for sequence in job.pending[prompt] if not sequence.ended]
        if sequences:
            candidates = self._candidates(job, sequences)
            if not candidates:
                return False
            sequences = self._place(job, sequences, candidates)
        if sequences:
            job.pending[prompt] = sequences
        else:
            del job.pending[prompt]
        return True

    def _place(self, job: Job, sequences: list[Sequence], candidates: list[Connection]) -> list[Sequence]:
        """Returns the sequences that the chosen replica had no room for."""
        first = sequences[0].begin
        if self.settings.routing == "prefix" and len(self.connections) > 1:
            job.trail.advance(first)
            blocks = job.trail.blocks
        else:
            blocks = []
        chosen = routing.choose(candidates, len(first.ids), blocks)
        chosen.last_chosen = next(self._choices)
        prefill = len(first.ids) - chosen.prefixes.known_tokens(blocks)
        chosen.prefixes.remember(blocks, job.trail.reused)
        if not job.placed:
            self.metrics.queue_time.observe(time.monotonic() - job.admitted)
        job.placed += 1
        room = _room_for(job, chosen)
        for sequence in sequences[:room]:
            job.start(chosen, sequence, prefill + routing.decode_work(sequence.begin))
            prefill = 0
        return sequences[room:]

    def _suitable(self, job: Job, sequences: list[Sequence]) -> list[Connection]:
        """The replicas that could serve these sequences of the job, given room."""
        sequences = [sequence for sequence in sequences if not sequence.ended]
        length = max((sequence.length for sequence in sequences), default=0)
        suitable = [each for each in self.connections if length <= each.ready.ctx and self._suits(job, each)]
        if any(sequence.has_delivered for sequence in sequences):
            return [connection for connection in suitable if "exact" in connection.ready.features]
        return suitable

    def _candidates(self, job: Job, sequences: list[Sequence]) -> list[Connection]:
        suitable = self._suitable(job, sequences)
        if not job.waiting:
            suitable = [connection for connection in suitable if connection.serving] or suitable
        if job.avoid is not None:
            suitable = [connection for connection in suitable if connection is not job.avoid] or suitable
        return [
            connection
            for connection in suitable
            if connection.has_room
            and _room_for(job, connection) > 0
            and not (job.deaths and _would_endanger(job, connection))
        ]

    def _suits(self, job: Job, connection: Connection) -> bool:
        if job.bound_to is None:
            takes = connection.serving
        else:  # A started request may finish on a replica that takes no new ones.
            takes = not connection.leaving and same_weights(connection.ready, job.bound_to)
        return takes and job.needs.allow(connection.ready, self.declarations)


def unavailable() -> RequestError:
    text = "No replica that can serve this request is up. Try again shortly."
    return RequestError(text, status=503, code="no_replica", retry_after=5)


def _room_for(job: Job, connection: Connection) -> int:
    """One request leaves a share of a replica's slots free, or all others would have to wait for its end."""
    spared = connection.lanes // _SPARED
    return connection.lanes - spared - job.slots_on[connection] if spared else sys.maxsize


def _would_endanger(job: Job, connection: Connection) -> bool:
    """Keep a request with one life left away from all other suspects, so that only a killer fails."""
    others = (slot.owner for slot in connection.slots.values() if slot.owner is not job)
    return any(other and other.deaths and max(job.deaths, other.deaths) == MAX_DEATHS - 1 for other in others)
