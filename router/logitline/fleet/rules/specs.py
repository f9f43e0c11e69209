"""From the config to the replicas that should exist, and the cores that each local worker gets."""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from logitline.config import Config, ReplicaGroup

_log = logging.getLogger("logitline")


class Spec(Struct, frozen=True, kw_only=True):
    """One replica. A reload keeps those whose spec is unchanged."""

    name: str
    address: str | None = None  # of a remote worker
    command: tuple[str, ...] = ()  # of a process that the router starts
    is_worker: bool = False  # the command is a local worker, which still needs an address to listen on
    cpus: frozenset[int] = frozenset()
    gpus: frozenset[int] = frozenset()

    def fights_with(self, other: "Spec") -> bool:
        """A worker's threads spin while they wait for each other, so it must not share their cores."""
        return bool(self.cpus & other.cpus) and max(len(self.cpus), len(other.cpus)) > 1


def specs_for(
    config: Config, cores: Sequence[int], resolved: Mapping[str, Sequence[str]]
) -> dict[Spec, ReplicaGroup]:
    """`resolved` gives the addresses behind each `dns` entry."""
    specs: dict[Spec, ReplicaGroup] = {}
    workers = [(group, gpus) for group in config.replicas if group.is_local for gpus in _gpus(group)]
    shares = iter(share_cores([group.threads for group, gpus in workers if not gpus], cores))
    for index, (group, gpus) in enumerate(workers):
        cpus = [] if gpus else next(shares)
        # A worker that has the machine to itself knows best how many threads to run.
        pinned = cpus if len(workers) > 1 or group.threads else []
        command = tuple(_worker_command(config, group, pinned, gpus))
        spec = Spec(
            name=f"local-{index}", command=command, is_worker=True, cpus=frozenset(cpus), gpus=frozenset(gpus)
        )
        specs[spec] = group
    engines = [
        (group.command, group) for group in config.replicas if group.command for _ in range(group.size)
    ]
    for index, (command, group) in enumerate(engines):
        specs[Spec(name=f"command-{index}", command=command)] = group
    for group in config.replicas:
        for address in [group.address] if group.address else resolved.get(group.dns or "", ()):
            specs.setdefault(Spec(name=address, address=address), group)
    return specs


def share_cores(wanted: Sequence[int | None], cores: Sequence[int]) -> list[list[int]]:
    """Disjoint cores for workers that want so many threads each. None wants an equal share of the rest."""
    if len(wanted) >= len(cores):
        shares = [[cores[index % len(cores)]] for index in range(len(wanted))]
    else:
        sizes = [threads or 1 for threads in wanted]
        while sum(sizes) > len(cores):
            sizes[sizes.index(max(sizes))] -= 1
        if open_ended := wanted.count(None):
            extra = (len(cores) - sum(sizes)) // open_ended
            sizes = [size if threads else size + extra for size, threads in zip(sizes, wanted, strict=True)]
        free = iter(cores)
        shares = [[next(free) for _ in range(size)] for size in sizes]
    if any(len(share) < (threads or 0) for share, threads in zip(shares, wanted, strict=True)):
        _log.warning("There are only %d cores, so some workers get fewer than their `threads`", len(cores))
    return shares


def within_quota(wanted: dict[Spec, ReplicaGroup], threads: int) -> dict[Spec, ReplicaGroup]:
    """Share a CPU quota out among the workers whose `threads` are not given.

    Each keeps its share of all the cores, or every container on a host would crowd onto the first few.
    """
    on_cpu = {spec: group for spec, group in wanted.items() if spec.cpus}
    given = [len(spec.cpus) for spec, group in on_cpu.items() if group.threads]
    share = max((threads - sum(given)) // max(len(on_cpu) - len(given), 1), 1)

    def limited(spec: Spec) -> Spec:
        old, new = (f"--threads={count}" for count in (len(spec.cpus), min(len(spec.cpus), share)))
        return replace(spec, command=tuple(new if word == old else word for word in spec.command))

    return {
        spec if group.threads or not spec.cpus else limited(spec): group for spec, group in wanted.items()
    }


def _gpus(group: ReplicaGroup) -> list[Sequence[int]]:
    """Those of each worker in the group, one for each of its ranks. Without a list, they count from 0."""
    gpus = group.gpus or range(group.size * group.ranks if group.device == "cuda" else 0)
    return [gpus[worker * group.ranks : (worker + 1) * group.ranks] for worker in range(group.size)]


def _worker_command(
    config: Config, group: ReplicaGroup, cpus: list[int], gpus: Sequence[int]
) -> Iterator[str]:
    # -P keeps a user's files in the current folder from shadowing the worker's imports.
    yield from (sys.executable, "-P", "-m", "logitline_worker")
    options: dict[str, object] = {
        "threads": len(cpus) or group.threads,
        "cpus": ",".join(map(str, cpus)) or None,
        "slots": None if group.slots is None else max(group.slots, 1),
        "context": group.context,
        "kv-tokens": group.kv_tokens,
        "step-tokens": group.step_tokens,
        "device": f"cuda:{','.join(map(str, gpus))}" if gpus else None,
        "dtype": group.dtype,
        "draft-model": group.draft_model,
        "revision": config.revision,
        "tokenizer": config.tokenizer,
    }
    if group.ranks > 1:
        options |= {"tensor-parallel": group.ranks, "lease-seconds": max(config.fleet.lease_seconds, 1)}
    yield from (f"--{name}={value}" for name, value in options.items() if value is not None)
    if group.speculation is False:
        yield "--no-speculation"
    yield from (f"--processor={name}={spec}" for name, spec in sorted(config.processors.items()))
    yield config.model
