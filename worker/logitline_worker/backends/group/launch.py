"""A group's processes on one machine: their ranks, cores and GPUs, their start and their end."""

import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass

from logitline_protocol.engine import LoadError
from logitline_protocol.machine import usable_cores
from logitline_worker.backends.group.link import Link, framed
from logitline_worker.backends.group.meeting import LOOPBACK, Address, await_ranks, join, listen_at
from logitline_worker.backends.group.messages import Leave
from logitline_worker.progress import report


@dataclass(frozen=True)
class Place:
    """Where one process stands in its group."""

    size: int
    rank: int
    here: range  # the ranks on this machine, of which the first starts the others
    rendezvous: Address

    @classmethod
    def of(cls, size: int, nodes: int, node: int, rendezvous: str | None, rank: int | None) -> "Place":
        if nodes > size:
            raise LoadError(f"--nodes {nodes} needs a --tensor-parallel of at least {nodes}")
        if node >= nodes:
            raise LoadError(f"--node-rank counts from 0, so it cannot be {node} with --nodes {nodes}")
        if nodes > 1 and not rendezvous:
            raise LoadError(
                "--nodes needs --rendezvous HOST:PORT, an address of the machine with --node-rank 0"
            )
        if size == 1 and rendezvous:
            raise LoadError("--rendezvous needs --tensor-parallel")
        here = range(size * node // nodes, size * (node + 1) // nodes)
        address = Address.parse(rendezvous) if rendezvous else LOOPBACK
        return cls(size, here[0] if rank is None else rank, here, address)

    def take_cores(self, threads: int) -> int:
        """Of the machine's threads, this rank's number. Threads spin, so no two ranks' may share a core."""
        cores, number, count = usable_cores(), self.here.index(self.rank), len(self.here)
        if count == 1:
            return threads
        first = len(cores) * number // count
        own = cores[first : max(len(cores) * (number + 1) // count, first + 1)]
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, own)
        return min(max(threads // count, 1), len(own))

    def device(self, devices: str) -> str:
        """Of those that --device lists for this machine's ranks. A plain `cuda` counts from 0."""
        number, count = self.here.index(self.rank), len(self.here)
        if not re.fullmatch(r"cuda:\d+(,\d+)*", devices):
            return f"cuda:{number}" if devices == "cuda" and number else devices
        gpus = devices.removeprefix("cuda:").split(",")
        if not len(set(gpus)) == len(gpus) == count:
            raise LoadError(
                f"--device {devices} must list one GPU for each rank on this machine, {count} in all"
            )
        return f"cuda:{gpus[number]}"


class Processes:
    """Whatever ends one rank ends all. A supervisor or the router then starts the group again."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._children: list[subprocess.Popen[bytes]] = []
        self._ending = threading.RLock()

    def linked(self) -> AbstractContextManager[list[Link]]:
        """Rank 0's links to all others, or another's to rank 0. The group ends with the block."""
        if self._place.size == 1:
            return nullcontext([])
        return self._follow() if self._place.rank else self._lead()

    @contextmanager
    def _lead(self) -> Iterator[list[Link]]:
        place, links, reason = self._place, [], ""
        try:
            server = listen_at(place.rendezvous)
            address = Address(*server.getsockname()[:2])
            self._start_others(address)
            if len(place.here) < place.size:
                report(f"rank 0 is waiting for the other machines at {address}")
            links = await_ranks(server, place.size, self.lose)
            yield links
        except BaseException as error:
            reason = str(error.__context__ or error) or type(error).__name__
            raise
        finally:
            self._end_others()
            for link in links:
                link.send(framed(Leave(reason)))

    @contextmanager
    def _follow(self) -> Iterator[list[Link]]:
        place = self._place
        is_first_here = place.rank == place.here[0]
        for number in signal.SIGTERM, signal.SIGINT:
            # A signal to all of a machine's processes must leave rank 0 the time to hand its slots back.
            signal.signal(
                number, (lambda *_: self.lose("it was told to")) if is_first_here else signal.SIG_IGN
            )
        try:
            if is_first_here:
                self._start_others(place.rendezvous)
            yield [join(place.rendezvous, place.rank, place.size, self.lose, report)]
        finally:
            self._end_others()

    def lose(self, reason: str) -> None:
        """In any thread, since the main one may be waiting for the very rank that is lost."""
        self._end_others()
        rank = self._place.rank
        with suppress(OSError):  # nobody may be left to read it
            report(f"rank {rank} stops: {reason}" if rank else f"error: {reason}")
        os._exit(1)

    def _start_others(self, rendezvous: Address) -> None:
        for rank in self._place.here[1:]:
            own = f"--rank={rank}", f"--rendezvous={rendezvous}", "--exit-with-stdin"
            command = [sys.executable, "-P", "-m", "logitline_worker", *own, *sys.argv[1:]]
            self._children.append(
                child := subprocess.Popen(command, stdin=subprocess.PIPE, stdout=sys.stderr)
            )
            threading.Thread(target=self._await, args=(rank, child), name="child", daemon=True).start()

    def _await(self, rank: int, child: "subprocess.Popen[bytes]") -> None:
        if code := child.wait():
            how = f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
            self.lose(f"rank {rank} {how}")

    def _end_others(self) -> None:
        """They hold nothing that is worth a gentler end."""
        self._ending.acquire()  # for good: what other threads then notice is only the consequence
        for child in self._children:
            child.kill()
        for child in self._children:
            child.wait()
