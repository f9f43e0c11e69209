"""How much of the machine this process may use: its affinity, its control groups and its resource limits."""

import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from logitline_protocol.engine import LoadError

_PROC = Path("/proc/self")


def usable_cores() -> list[int]:
    has_affinity = hasattr(os, "sched_getaffinity")
    return sorted(os.sched_getaffinity(0) if has_affinity else range(os.cpu_count() or 1))


def usable_threads(proc: Path = _PROC) -> int:
    """How many can be busy all the time. A quota is rounded down, since a throttled thread holds up all."""
    limits = [len(usable_cores())]
    for group in _control_groups("cpu", proc):
        match _numbers(group / "cpu.max") or _numbers(
            group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"
        ):
            case [quota, period] if quota > 0:
                limits.append(max(quota // period, 1))
    return min(limits)


def usable_memory(proc: Path = _PROC) -> int:
    """In bytes."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups("memory", proc):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return min(limits)


def resident_memory() -> int:
    """The bytes that this process has and the system cannot take back; 0 where that is not known."""
    return _own_bytes("RssAnon")


def mappable_memory() -> int | None:
    """The bytes that `ulimit -d` and `ulimit -v` still allow, if either is set. Untouched ones count too."""
    left = [
        max(limit - _own_bytes(name), 0)
        for kind, name in ((resource.RLIMIT_DATA, "VmData"), (resource.RLIMIT_AS, "VmSize"))
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    ]
    return min(left, default=None)


@contextmanager
def blaming_memory_limits() -> Iterator[None]:
    """Under a `ulimit`, each library fails in its own way when it can map nothing more."""
    try:
        yield
    except (MemoryError, OSError, RuntimeError, ImportError) as error:
        if (left := mappable_memory()) is None:
            raise
        raise LoadError(
            f"cannot load the model, with {left >> 20} MiB left under ulimit -d or -v: {error!r}"
        ) from None


def _own_bytes(name: str) -> int:
    used = {name: rest for name, _, rest in (line.partition(":") for line in _lines(_PROC / "status"))}
    return 1024 * int(used.get(name, "0").split()[0])


def _control_groups(controller: str, proc: Path) -> Iterator[Path]:
    """The folders of this process's group and of those above it, in both versions of the interface."""
    own = {}
    for line in _lines(proc / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _lines(proc / "mountinfo"):
        fields = line.split(" ")
        root, mount, kind, options = fields[3], fields[4], fields[-3], fields[-1].split(",")
        if kind in own and (kind == "cgroup2" or controller in options):
            # In a container, what is mounted may be only its own group.
            inner = own[kind].relative_to(root) if own[kind].is_relative_to(root) else PurePosixPath()
            yield from (Path(mount, group) for group in (inner, *inner.parents))


def _numbers(*paths: Path) -> list[int]:
    """There are none if a file is missing or reads "max"."""
    with suppress(OSError, ValueError):
        return [int(word) for path in paths for word in path.read_text().split()]
    return []


def _lines(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).split("\n")[:-1] if path.exists() else []
