"""How ranks find their places and each other, and notice a loss."""

import socket
from contextlib import ExitStack
from importlib.metadata import version
from queue import SimpleQueue

import pytest

from logitline_protocol.engine import LoadError
from logitline_worker.backends.group import launch
from logitline_worker.backends.group.launch import Place
from logitline_worker.backends.group.link import framed
from logitline_worker.backends.group.meeting import LOOPBACK, Address, await_ranks, listen_at
from logitline_worker.backends.group.messages import Join

RELEASE = version("logitline")


def meet(stack, size, *greetings, lose=lambda reason: None):
    """Rank 0's links, and the sockets of callers who send these bytes and then nothing."""
    server = listen_at(LOOPBACK)
    callers = [stack.enter_context(socket.create_connection(server.getsockname())) for _ in greetings]
    for caller, greeting in zip(callers, greetings, strict=True):
        caller.sendall(greeting)
    return await_ranks(server, size, lose), callers


def test_callers_that_are_no_ranks_are_passed_over():
    strays = b"GET / HTTP/1.1\r\n\r\n", (3).to_bytes(8) + b"abc"
    with ExitStack() as stack:
        links, _ = meet(stack, 3, *strays, framed(Join(RELEASE, 2, 3)), framed(Join(RELEASE, 1, 3)))
        assert [link.rank for link in links] == [1, 2]


@pytest.mark.parametrize(
    ("joins", "words"),
    [
        ([Join("0.0.1", 1, 3)], "rank 1 is logitline '0.0.1'"),
        ([Join(RELEASE, 1, 2)], "rank 1 has --tensor-parallel 2, and rank 0 has 3"),
        ([Join(RELEASE, 1, 3)] * 2, "its own --node-rank"),
    ],
)
def test_a_rank_of_another_group_is_refused(joins, words):
    with ExitStack() as stack, pytest.raises(LoadError, match=words):
        meet(stack, 3, *map(framed, joins))


def test_a_rank_that_ends_or_falls_silent_is_named():
    losses = SimpleQueue()
    with ExitStack() as stack:
        links, callers = meet(stack, 3, *(framed(Join(RELEASE, rank, 3)) for rank in (1, 2)), lose=losses.put)
        callers[1].shutdown(socket.SHUT_WR)
        assert losses.get(timeout=60) == "rank 2 is lost: it has ended"
        links[0].patience = 0.2
        assert losses.get(timeout=60) == "rank 1 is lost: it has not answered for 0.2 s"


def test_rank_0_does_not_listen_on_all_interfaces():
    with pytest.raises(LoadError, match="the address at which the others reach rank 0"):
        listen_at(Address.parse("0.0.0.0:5556"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((2, 3, 0, "a:1"), "--tensor-parallel of at least 3"),
        ((2, 2, 2, "a:1"), "--node-rank counts from 0"),
        ((2, 2, 0, None), "--nodes needs --rendezvous"),
        ((1, 1, 0, "a:1"), "--rendezvous needs --tensor-parallel"),
        ((2, 2, 0, "a"), "a host and a port"),
    ],
)
def test_flags_that_do_not_fit_are_named(arguments, words):
    with pytest.raises(LoadError, match=words):
        Place.of(*arguments, rank=None)


@pytest.mark.parametrize(
    ("cores", "threads", "expected"),
    [
        (7, 7, [([0, 1], 2), ([2, 3], 2), ([4, 5, 6], 2)]),
        (7, 3, [([0, 1], 1), ([2, 3], 1), ([4, 5, 6], 1)]),
        (2, 8, [([0], 1), ([0], 1), ([1], 1)]),
    ],
)
def test_ranks_that_share_a_core_have_no_threads_that_spin(monkeypatch, cores, threads, expected):
    taken = []
    monkeypatch.setattr(launch, "usable_cores", lambda: list(range(cores)))
    monkeypatch.setattr(launch.os, "sched_setaffinity", lambda pid, own: taken.append(own), raising=False)
    counts = [Place.of(5, 2, 1, "a:1", rank).take_cores(threads) for rank in (2, 3, 4)]
    assert list(zip(taken, counts, strict=True)) == expected


def test_each_rank_of_a_machine_has_a_gpu_of_its_own():
    places = [Place.of(4, 2, 1, "a:1", rank) for rank in (None, 3)]
    assert [place.device("cuda:5,2") for place in places] == ["cuda:5", "cuda:2"]
    assert [place.device("cuda") for place in places] == ["cuda", "cuda:1"]
    for devices in "cuda:0", "cuda:1,1":
        with pytest.raises(LoadError, match="one GPU for each rank on this machine, 2 in all"):
            places[0].device(devices)
