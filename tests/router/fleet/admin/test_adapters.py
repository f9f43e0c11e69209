import asyncio
import os
import signal

import pytest
from msgspec.structs import replace

from logitline.config.loading import parse_config
from logitline.errors import RequestError, StartupError
from logitline_protocol.fake import adapter_digest
from tests.support.fleets import (
    answer,
    fleet_from,
    metric,
    oracle,
    read,
    request,
    running_fleet,
    serving,
    until,
)
from tests.support.server import fake_engines

PACED = fake_engines("--step-delay", 0.003, count=2)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "adapter").write_bytes(b"first")
    return tmp_path / "adapter"


def under(content, begins):
    return oracle(replace(b, params=replace(b.params, adapter=adapter_digest(content))) for b in begins)


def kill_the_busy_replica(fleet):
    os.kill(next(replica.pid for replica in serving(fleet) if replica.in_flight), signal.SIGKILL)


async def test_one_request_mixes_the_base_and_an_adapter_from_the_config(path):
    async with fleet_from(parse_config({"replicas": [PACED], "lora": {"a": str(path)}})) as fleet:
        plain, [_, adapted] = request(), request(n=2, adapter="a")
        ticket = fleet.submit([*plain, adapted])
        assert await read(ticket) == oracle(plain) + under(b"first", [adapted])
        assert ticket.bindings[0].fingerprint_with("a") != ticket.bindings[0].fingerprint_with("")


async def test_an_adapter_that_cannot_be_read_stops_the_start(path):
    with pytest.raises(StartupError, match=r"adapter a: .* cannot read"):
        async with fleet_from(parse_config({"replicas": [PACED], "lora": {"a": f"{path}.absent"}})):
            pass


async def test_a_started_request_keeps_its_adapter_through_a_reload_an_unload_and_a_death(path):
    async with running_fleet(PACED) as fleet:
        await fleet.load_adapter("a", str(path))
        old = fleet.submit(request(400, adapter="a"))
        await until(lambda: old.unread)
        path.write_bytes(b"second")
        await fleet.load_adapter("a", str(path))
        new = fleet.submit(request(adapter="a"))
        assert await read(new) == under(b"second", request())
        await fleet.unload_adapter("a")
        kill_the_busy_replica(fleet)
        assert await read(old) == under(b"first", request(400))
        assert metric(fleet, "failovers_total") == 1
        assert old.bindings[0].fingerprint_with("a") != new.bindings[0].fingerprint_with("a")
        with pytest.raises(RequestError, match="No adapter is loaded as `a`"):
            fleet.submit(request(adapter="a"))


async def test_a_restarted_replica_catches_up_also_on_an_adapter_that_has_lost_its_name(path):
    async with running_fleet(fake_engines("--step-delay", 0.003)) as fleet:
        await fleet.load_adapter("a", str(path))
        ticket = fleet.submit(request(100, adapter="a"))
        await until(lambda: ticket.unread)
        await fleet.unload_adapter("a")
        kill_the_busy_replica(fleet)
        assert await read(ticket) == under(b"first", request(100))


async def test_a_restarted_replica_never_serves_a_changed_file_under_the_old_name(path):
    async with running_fleet(fake_engines("--step-delay", 0.003), replica_wait_seconds=2) as fleet:
        await fleet.load_adapter("a", str(path))
        path.write_bytes(b"second")
        ticket = fleet.submit(request(100, adapter="a"))
        kill_the_busy_replica(fleet)
        with pytest.raises(RequestError, match="No replica"):
            await read(ticket)
        await until(lambda: serving(fleet))
        assert await answer(fleet, request()) == oracle(request())


async def test_loading_stops_no_request_and_a_failure_keeps_the_name(path):
    async with running_fleet(fake_engines("--read-delay", 0.5)) as fleet:
        loading = asyncio.create_task(fleet.load_adapter("a", str(path)))
        await asyncio.sleep(0)
        assert await answer(fleet, request()) == oracle(request())
        await loading
        with pytest.raises(RequestError, match="cannot read"):
            await fleet.load_adapter("a", f"{path}.absent")
        assert await answer(fleet, request(adapter="a")) == under(b"first", request())


async def test_replicas_without_the_feature_get_no_adapter(path):
    plain = fake_engines("--features", "exact")
    async with running_fleet(plain) as fleet:
        with pytest.raises(RequestError, match="No replica declares `adapters`"):
            await fleet.load_adapter("a", str(path))
    async with running_fleet(plain, PACED) as fleet:
        await fleet.load_adapter("a", str(path))
        begins = [replace(b, ids=[b.slot]) for b in request(n=20, adapter="a")]
        assert await answer(fleet, begins) == under(b"first", begins)


async def test_of_two_loads_that_may_not_replace_only_the_first_succeeds(path):
    async with running_fleet(PACED) as fleet:
        loads = (fleet.load_adapter("a", str(path), replace=False) for _ in range(2))
        first, second = await asyncio.gather(*loads, return_exceptions=True)
        assert first.digest == adapter_digest(b"first") and "has this name already" in str(second)


async def test_a_restarted_replica_finds_an_adapter_whose_twin_is_gone(path):
    twin = path.with_name("twin")
    twin.write_bytes(b"first")
    async with running_fleet(fake_engines("--step-delay", 0.003)) as fleet:
        for each in path, twin:
            await fleet.load_adapter(each.name, str(each))
        twin.unlink()
        ticket = fleet.submit(request(100, adapter="twin"))
        kill_the_busy_replica(fleet)
        assert await read(ticket) == under(b"first", request(100))
