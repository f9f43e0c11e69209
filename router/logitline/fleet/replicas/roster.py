"""Makes the set of replicas follow the config and DNS, without a gap in service."""

import asyncio
import logging
import socket
import time
from collections.abc import Collection, Iterator

from logitline.fleet.replicas.replica import Replica, Supervisor
from logitline.fleet.rules.declared import Needs, at_most, refusal, unavailable
from logitline.fleet.rules.specs import Spec, specs_for, within_quota
from logitline.status import ReplicaStatus
from logitline_protocol.lines import Ready
from logitline_protocol.machine import usable_cores, usable_threads

_log = logging.getLogger("logitline")


class Roster:
    def __init__(self, supervisor: Supervisor) -> None:
        self.wanted: dict[Spec, Replica] = {}
        self.resolved: dict[str, list[str]] = {}
        self._relieved: dict[Spec, Replica] = {}  # no longer wanted, but serving until their successors do
        self._retired: list[Replica] = []
        self._supervisor = supervisor
        self._unresolvable: set[str] = set()
        self._cores, self._threads = usable_cores(), usable_threads()

    def __iter__(self) -> Iterator[Replica]:
        yield from self.wanted.values()
        yield from self._relieved.values()
        yield from self._retired

    def follow_config(self) -> None:
        wanted = specs_for(self._supervisor.config, self._cores, self.resolved)
        if self._threads < len(self._cores):
            wanted = within_quota(wanted, self._threads)
        known, self.wanted = self.wanted | self._relieved, {}
        self._relieved = {spec: replica for spec, replica in known.items() if spec not in wanted}
        for spec, group in wanted.items():
            if spec in known:
                known[spec].regroup(group)
            self.wanted[spec] = known.get(spec) or Replica(spec, group, self._supervisor, self._vacate(spec))
        self._retire_relieved()

    def tick(self, seconds: float) -> None:
        self._retire_relieved()
        self._retired = [replica for replica in self._retired if not replica.task.done()]
        for replica in self:
            replica.tick(seconds)

    def status(self) -> list[ReplicaStatus]:
        """An outgoing replica may have its successor's name, so it gets a suffix."""
        statuses = [replica.status() for replica in self]
        for number, status in enumerate(statuses[len(self.wanted) :], 1):
            status.name += f" (outgoing {number})"
        return statuses

    def check_worth_waiting(self, needs: Needs, widest: Ready | None, others: Collection[Ready]) -> None:
        """No connected replica can serve a request. Raise, unless one that may is about to be back."""
        config = self._supervisor.config
        patience = time.monotonic() - config.fleet.replica_wait_seconds
        problems, could = [], False
        by_group = {replica.group: replica.declared for replica in self if replica.declared}
        for replica in self.wanted.values():
            ready = replica.declared or by_group.get(replica.group)
            ready = ready or at_most(replica.group, widest, config.processors)
            problem = needs.unmet(ready)
            if problem and not needs.allow(ready, others):
                problems.append(problem)
            elif self._supervisor.has_started and replica.down_since > patience:
                return
            else:
                could = True
        raise unavailable() if could or not problems else refusal(problems)

    async def resolve(self) -> None:
        names = [group.dns for group in self._supervisor.config.replicas if group.dns]
        found = dict(zip(names, await asyncio.gather(*map(self._addresses, names)), strict=True))
        if found != self.resolved:
            self.resolved = found
            self.follow_config()

    async def close(self) -> None:
        replicas = list(self)
        for replica in replicas:
            replica.end()
        await asyncio.gather(*(replica.task for replica in replicas), return_exceptions=True)

    def _vacate(self, spec: Spec) -> list[Replica]:
        """A GPU has no memory for a worker beside its successor, so there the old one goes first."""
        for other in [other for other in self._relieved if other.gpus & spec.gpus]:
            self._retire(other, self._supervisor.config.fleet.drain_seconds)
        return [replica for replica in self._retired if replica.spec.gpus & spec.gpus]

    def _retire_relieved(self) -> None:
        """Successors that never come up, as after a bad edit, leave the old replicas serving."""
        if not self._relieved:
            return
        wanted = self.wanted.values()
        successors = [replica.connection for replica in wanted if replica.connection]
        relief = any(connection.serving for connection in successors) and all(
            replica.settled or replica.spec.address for replica in wanted
        )
        for spec, replica in list(self._relieved.items()):
            if replica.connection is None:
                self._retire(spec, 0)
            elif relief:
                ready = replica.connection.ready
                can_move = "exact" in ready.features and any(
                    connection.ready.fingerprint == ready.fingerprint for connection in successors
                )
                at_once = can_move and any(spec.fights_with(other) for other in self.wanted)
                self._retire(spec, 0 if at_once else self._supervisor.config.fleet.drain_seconds)

    def _retire(self, spec: Spec, seconds: float) -> None:
        _log.info("%s is no longer wanted", spec.name)
        replica = self._relieved.pop(spec)
        replica.retire(seconds)
        self._retired.append(replica)

    async def _addresses(self, name: str) -> list[str]:
        host, _, port = name.rpartition(":")
        try:
            loop = asyncio.get_running_loop()
            records = await loop.run_in_executor(None, socket.getaddrinfo, host.strip("[]"), None)
        except (OSError, UnicodeError) as error:
            if name not in self._unresolvable:
                _log.warning("Cannot resolve %s yet: %s", host, error)
            self._unresolvable.add(name)
            # A name server's hiccup must not drop workers. Those that are really gone stop answering.
            return self.resolved.get(name, [])
        self._unresolvable.discard(name)
        # A worker with both kinds of address would otherwise count twice.
        hosts = {str(address[0]) for family, *_, address in records if family == socket.AF_INET}
        hosts = hosts or {f"[{address[0]}]" for *_, address in records}
        return [f"tcp://{host}:{port}" for host in sorted(hosts)]
