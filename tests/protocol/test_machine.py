import os
import resource

import pytest

from logitline_protocol import machine
from logitline_protocol.engine import LoadError

V2 = "30 20 0:26 {root} {top}/unified rw shared:4 - cgroup2 cgroup2 rw\n"
V1 = (
    "31 20 0:27 {root} {top}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "32 20 0:28 {root} {top}/memory rw - cgroup cgroup rw,memory\n"
    "33 20 0:29 {root} {top}/cpuset rw - cgroup cgroup rw,cpuset\n"
)
IN_V1 = "3:cpuset:/\n2:cpu,cpuacct:/pod/box\n1:memory:/pod/box\n0::/\n"


def quota(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("groups", "mounts", "root", "files", "threads", "memory"),
    [
        ("0::/\n", V2, "/", {"unified/cpu.max": "250000 100000", "unified/memory.max": 900}, 2, 900),
        ("0::/\n", V2, "/", {"unified/cpu.max": "max 100000", "unified/memory.max": "max"}, 8, None),
        ("0::/\n", V2, "/", {"unified/cpu.max": "50000 100000"}, 1, None),
        (
            "0::/pod/box\n",
            V2,
            "/",
            {
                "unified/pod/box/cpu.max": "600000 100000",
                "unified/pod/cpu.max": "300000 100000",
                "unified/pod/box/memory.max": 700,
                "unified/pod/memory.max": 800,
                "unified/other/memory.max": 1,
            },
            3,
            700,
        ),
        (
            IN_V1,
            V1 + V2,
            "/",
            quota("cpu/pod/box", -1) | quota("cpu/pod", 400_000) | {"memory/pod/memory.limit_in_bytes": 600},
            4,
            600,
        ),
        (IN_V1, V1, "/pod/box", quota("cpu", 500_000) | {"memory/memory.limit_in_bytes": 500}, 5, 500),
        (IN_V1, V1, "/", quota("cpu", -1) | {"memory/memory.limit_in_bytes": 2**63 - 4096}, 8, None),
    ],
)
def test_the_tightest_control_group_counts(
    tmp_path, monkeypatch, groups, mounts, root, files, threads, memory
):
    monkeypatch.setattr(machine, "usable_cores", lambda: list(range(8)))
    physical = machine.usable_memory(tmp_path)
    for name, text in (
        files | {"cgroup": groups, "mountinfo": mounts.format(top=tmp_path, root=root)}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert (machine.usable_threads(tmp_path), machine.usable_memory(tmp_path)) == (
        threads,
        memory or physical,
    )


@pytest.mark.parametrize("limited", [resource.RLIMIT_DATA, resource.RLIMIT_AS])
def test_a_resource_limit_leaves_what_is_not_yet_mapped_and_is_named(monkeypatch, tmp_path, limited):
    (tmp_path / "status").write_text("Name:\tpython\nVmSize:\t    3 kB\nVmData:\t    2 kB\n")
    monkeypatch.setattr(machine, "_PROC", tmp_path)
    limits = dict.fromkeys([resource.RLIMIT_DATA, resource.RLIMIT_AS], resource.RLIM_INFINITY)
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limits[kind], resource.RLIM_INFINITY))
    assert machine.mappable_memory() is None
    with pytest.raises(MemoryError), machine.blaming_memory_limits():
        raise MemoryError
    limits[limited] = 2**40
    assert machine.mappable_memory() == 2**40 - (2048 if limited == resource.RLIMIT_DATA else 3072)
    with pytest.raises(LoadError, match="ulimit"), machine.blaming_memory_limits():
        raise MemoryError


def test_without_affinity_and_proc_the_whole_machine_counts(monkeypatch, tmp_path):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 3)
    monkeypatch.setattr(machine, "_PROC", absent := tmp_path / "proc")
    assert (machine.usable_cores(), machine.usable_threads(absent)) == ([0, 1, 2], 3)
    assert machine.usable_memory(absent) > 2**28
    assert machine.resident_memory() == 0
