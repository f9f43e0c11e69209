import asyncio
import os
import signal
from pathlib import Path

import pytest

from logitline.errors import RequestError
from logitline_protocol.fake import FINGERPRINT, loaded_fingerprint
from logitline_protocol.lines import Begin
from tests.support.fleets import (
    answer,
    config_of,
    in_flight,
    metric,
    oracle,
    read,
    remote_engine,
    request,
    running_fleet,
    serving,
    until,
)
from tests.support.server import fake_engines

PACED = fake_engines("--slots", 2, "--step-delay", 0.003, count=2)


@pytest.fixture
def checkpoints(tmp_path):
    folders = [tmp_path / name for name in ("one", "two")]
    for folder in folders:
        folder.mkdir()
    return list(map(str, folders))


def versions(fleet):
    return [replica.weight_version for replica in serving(fleet)]


async def test_pause_holds_new_requests_and_lets_started_ones_finish():
    async with running_fleet(PACED) as fleet:
        started = fleet.submit(request(20))
        fleet.pause()
        held = fleet.submit(request())
        assert await read(started) == oracle(request(20))
        assert (in_flight(fleet), held.unread, fleet.status().queued_requests) == (0, [], 1)
        assert fleet.healthy
        fleet.resume()
        assert await read(held) == oracle(request())


async def test_flush_empties_every_cache():
    async with running_fleet(PACED) as fleet:
        begins = request(1, prompt=range(65))
        for _ in range(2):
            await answer(fleet, begins)
        await fleet.flush()
        await answer(fleet, begins)
        assert metric(fleet, "cached_tokens_total") == 64


async def test_no_request_spans_two_versions(checkpoints):
    async with running_fleet(PACED) as fleet:
        begins = [Begin(index, 5, [index]) for index in range(30)]  # most still wait in the router
        old = fleet.submit(begins)
        update = asyncio.create_task(fleet.update_weights(checkpoints[0], "v1", False))
        await until(lambda: old.unread)
        new = fleet.submit(begins)
        await update
        assert await read(old) == oracle(begins)
        assert await read(new) == oracle(begins, loaded_fingerprint(checkpoints[0]))
        assert (old.weight_version, new.weight_version) == ("default", "v1")
        assert (fleet.model_path, fleet.weight_version, versions(fleet)) == (checkpoints[0], "v1", ["v1"] * 2)


async def test_an_update_can_abort_and_survives_its_caller_hanging_up(checkpoints):
    async with running_fleet(PACED) as fleet:
        ticket = fleet.submit(request(8000))
        update = asyncio.create_task(fleet.update_weights(checkpoints[0], "v1", True))
        assert (await read(ticket))[-1].reason == "cancel"
        update.cancel()
        await until(lambda: versions(fleet) == ["v1"] * 2)


async def test_replicas_that_restart_or_join_get_the_current_weights_before_they_serve(checkpoints):
    async with running_fleet(PACED | {"count": 1}) as fleet:
        await fleet.update_weights(checkpoints[0], "v1", False)
        os.kill(serving(fleet)[0].pid, signal.SIGKILL)
        await fleet.reconfigure(config_of(PACED))
        expected = oracle(request(), loaded_fingerprint(checkpoints[0]))
        while not all(replica.served for replica in fleet.status().replicas):
            assert await answer(fleet, request()) == expected
        assert versions(fleet) == ["v1"] * 2


async def test_a_checkpoint_that_any_replica_refuses_leaves_the_old_weights_on_all(checkpoints, tmp_path):
    # A relative path is there for one replica and missing for the other, as on two machines.
    groups = [{"command": ["env", "-C", folder, *PACED["command"]]} for folder in checkpoints]
    os.mkdir(f"{checkpoints[0]}/only-here")
    async with running_fleet(*groups) as fleet:
        await fleet.update_weights(str(tmp_path), "v1", False)
        for path in "nowhere", "only-here":
            with pytest.raises(RequestError, match="were not updated") as failure:
                await fleet.update_weights(path, "v2", False)
            assert failure.value.status == 400
            assert (fleet.weight_version, versions(fleet)) == ("v1", ["v1"] * 2)
            assert await answer(fleet, request()) == oracle(request(), loaded_fingerprint(str(tmp_path)))


async def test_a_replica_that_cannot_load_is_named_before_anything_changes(checkpoints):
    async with running_fleet(fake_engines(), fake_engines(features=["exact"])) as fleet:
        with pytest.raises(RequestError, match="command-1 cannot load"):
            await fleet.update_weights(checkpoints[0], "v1", False)
        assert [replica.fingerprint for replica in serving(fleet)] == [FINGERPRINT] * 2


async def test_routers_on_the_same_workers_follow_each_others_updates(checkpoints):
    with remote_engine("--step-delay", 0.002) as one, remote_engine("--step-delay", 0.002) as two:
        groups = {"address": one.address}, {"address": two.address}
        async with running_fleet(*groups) as first, running_fleet(*groups) as second:
            await until(lambda: len(serving(first)) == len(serving(second)) == 2)

            async def client(fleet):
                while True:
                    ticket = fleet.submit(request(5))
                    assert await read(ticket) == oracle(request(5), fingerprints[ticket.weight_version])

            fingerprints = {"default": FINGERPRINT}
            clients = [asyncio.create_task(client(fleet)) for fleet in [first, second] * 3]
            for step, fleet in enumerate([first, second, second, first]):
                version = f"v{step}"
                fingerprints[version] = loaded_fingerprint(checkpoints[step % 2])
                await fleet.update_weights(checkpoints[step % 2], version, False)
                await until(lambda v=version: versions(first) == versions(second) == [v] * 2)
            for task in clients:
                assert task.cancel(), task.exception()

            async with running_fleet(*groups, fake_engines()) as newcomer:
                await until(lambda: versions(newcomer) == ["v3"] * 3)
                assert newcomer.weight_version == first.weight_version == second.weight_version == "v3"


async def test_a_checkpoint_can_be_overwritten_in_place_with_or_without_a_new_version(tmp_path):
    path = tmp_path / "weights"
    with remote_engine() as shared:
        group = {"address": shared.address}
        async with running_fleet(group, PACED) as fleet, running_fleet(group) as follower:
            await until(lambda: len(serving(fleet)) == 3)
            for size, version in enumerate(["v1", "v2", "v2"], 1):
                path.write_bytes(bytes(size))
                await fleet.update_weights(str(path), version, False)
                fingerprint = loaded_fingerprint(str(path), size)
                assert versions(fleet) == [version] * 3
                await until(lambda f=fingerprint: [each.fingerprint for each in serving(follower)] == [f])
                for router in fleet, follower:
                    assert await answer(router, request()) == oracle(request(), fingerprint)


async def test_a_replica_that_reads_the_next_weights_too_early_does_not_serve_them(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(bytes(1))
    async with running_fleet(PACED) as fleet:
        await fleet.update_weights(str(path), "v1", False)
        path.write_bytes(bytes(2))
        os.kill(serving(fleet)[0].pid, signal.SIGKILL)
        early = loaded_fingerprint(str(path), 2)
        await until(lambda: fleet.status().replicas[0].fingerprint == early)
        assert [each.fingerprint for each in serving(fleet)] == [loaded_fingerprint(str(path), 1)]
        await fleet.update_weights(str(path), "v2", False)
        assert [each.fingerprint for each in serving(fleet)] == [early] * 2


async def test_going_back_to_an_overwritten_checkpoint_does_not_serve_the_refused_one(checkpoints):
    groups = [{"command": ["env", "-C", folder, *PACED["command"]]} for folder in checkpoints]
    here, there = (Path(folder, "weights") for folder in checkpoints)
    for path in here, there:
        path.write_bytes(bytes(1))
    async with running_fleet(*groups) as fleet:
        await fleet.update_weights("weights", "v1", False)
        here.write_bytes(bytes(2))
        there.unlink()
        with pytest.raises(RequestError, match="were not updated"):
            await fleet.update_weights("weights", "v2", False)
        assert [each.fingerprint for each in serving(fleet)] == [loaded_fingerprint("weights", 1)]


async def test_a_flush_names_the_replicas_that_may_have_kept_their_cache():
    async with running_fleet(fake_engines(), fake_engines(features=["exact"])) as fleet:
        assert "command-1 was not flushed: it cannot flush" in await fleet.flush()
        os.kill(serving(fleet)[0].pid, signal.SIGKILL)
        assert "command-0" not in await fleet.flush()  # it comes back with an empty one
    with remote_engine() as engine:
        async with running_fleet({"address": engine.address}) as fleet:
            engine.kill()
            with pytest.raises(RequestError, match=f"{engine.address} was not flushed"):
                await fleet.flush()
