import asyncio
import os
import socket
import sys

import pytest
from msgspec.structs import replace

from logitline.errors import RequestError, StartupError
from logitline.fleet.replicas.process import Child
from tests.support.fleets import (
    answer,
    config_of,
    fleet_from,
    metric,
    oracle,
    read,
    remote_engine,
    request,
    running_fleet,
    serving,
    until,
)
from tests.support.server import fake_engines, is_running


def paced(count, *flags):
    return fake_engines("--step-delay", 0.005, *flags, count=count)


@pytest.mark.parametrize(("drain_seconds", "moved"), [(60, 0), (0.01, 1)])
async def test_a_dropped_replica_finishes_its_requests_or_hands_them_over(drain_seconds, moved):
    async with running_fleet(paced(2)) as fleet:
        kept, dropped = (replica.pid for replica in serving(fleet))
        begins = request(250)
        tickets = [fleet.submit(begins), fleet.submit(begins)]
        await fleet.reconfigure(config_of(paced(1), drain_seconds=drain_seconds))
        assert [replica.state for replica in fleet.status().replicas] == ["serving", "draining"]
        assert await asyncio.gather(*map(read, tickets)) == [oracle(begins)] * 2
        await until(lambda: [replica.pid for replica in fleet.status().replicas] == [kept])
        assert not is_running(dropped)
        assert metric(fleet, "failovers_total") == moved


async def test_a_replica_serves_until_its_successor_does():
    async with running_fleet(paced(1)) as fleet:
        [old] = serving(fleet)
        await fleet.reconfigure(config_of({"command": ["false"]}))
        await until(lambda: fleet.status().replicas[0].problem)
        assert await answer(fleet, request()) == oracle(request())

        await fleet.reconfigure(config_of(paced(1, "--slots", 3)))
        while is_running(old.pid):
            assert fleet.healthy
            assert await answer(fleet, request()) == oracle(request())
        assert [replica.slots for replica in serving(fleet)] == [3]


async def test_a_replica_that_is_still_starting_is_taken_to_be_like_its_group():
    async with running_fleet(paced(1, "--logprobs", "none")) as fleet:
        await fleet.reconfigure(config_of(paced(2, "--logprobs", "none")))
        with pytest.raises(RequestError, match="logprobs=none"):
            fleet.submit(request(logprobs=1))


async def test_narrowing_applies_without_a_restart_and_the_model_cannot_change():
    async with running_fleet(paced(1)) as fleet:
        [before] = serving(fleet)
        await fleet.reconfigure(config_of(paced(1) | {"logprobs": "first"}))
        [after] = serving(fleet)
        assert (after.pid, after.logprobs, fleet.declared.logprobs) == (before.pid, "first", "first")
        for key in "model", "revision", "tokenizer":
            with pytest.raises(StartupError, match=f"`{key}` can change only with a restart"):
                await fleet.reconfigure(replace(config_of(paced(2)), **{key: "other"}))
        assert len(fleet.status().replicas) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, loopback has only 127.0.0.1")
async def test_workers_come_and_go_with_a_dns_name(monkeypatch):
    def lookup(host, port):
        assert host == "workers.test"
        if not addresses:
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, 0)) for address in addresses]

    addresses = ["127.0.0.2"]
    monkeypatch.setattr(socket, "getaddrinfo", lookup)
    with remote_engine(listen="tcp://127.0.0.2:0") as one:
        port = one.address.rpartition(":")[2]
        with remote_engine(listen=f"tcp://127.0.0.3:{port}") as two:
            async with running_fleet({"dns": f"workers.test:{port}"}, dns_seconds=0.02) as fleet:
                addresses.append("127.0.0.3")
                await until(
                    lambda: [replica.name for replica in serving(fleet)] == [one.address, two.address]
                )
                del addresses[0]
                await until(lambda: [replica.name for replica in fleet.status().replicas] == [two.address])
                addresses.clear()
                await asyncio.sleep(0.1)
                assert await answer(fleet, request()) == oracle(request())


async def test_a_tcp_worker_needs_the_right_key():
    with remote_engine(env=os.environ | {"LOGITLINE_WORKER_KEY": "right"}) as worker:
        config = config_of({"address": worker.address})
        async with running_fleet(fake_engines(), {"address": worker.address}, lease_seconds=2) as fleet:
            await until(lambda: fleet.status().replicas[1].problem)
            assert "key" in fleet.status().replicas[1].problem.lower()
        async with fleet_from(replace(config, worker_key="right")) as fleet:
            assert await answer(fleet, request()) == oracle(request())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["no-such-program"], "cannot run no-such-program: No such file or directory"),
        (["false"], "replica command-0 cannot start: it exited with code 1"),
        (["echo", "hello"], "replica command-0 cannot start: it broke the protocol"),
        (
            ["sh", "-c", "exec >&2; printf '10%%\\nerr'; sleep 0.5; echo 'or: no such model'; exit 2"],
            "cannot start: no such model$",
        ),
    ],
)
async def test_a_replica_that_cannot_start_is_one_clear_error(command, message, capsys):
    with pytest.raises(StartupError, match=message):
        async with running_fleet({"command": command}):
            pass
    assert capsys.readouterr().err == ("10%\n" if "model" in message else "")


async def test_a_child_is_reaped_where_its_dead_group_cannot_be_signalled(monkeypatch):
    def killpg(group, number):
        raise PermissionError

    child = await Child.start(["true"], talks_on_stdout=False)
    monkeypatch.setattr(os, "killpg", killpg)
    await child.stop(gently=False)
    assert child.process.returncode == 0
