import asyncio
import os
import signal

import pytest

from logitline.errors import RequestError, StartupError
from logitline_protocol.fake.model import VOCAB
from logitline_protocol.lines import Token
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
from tests.support.server import fake_engines, is_running

SHORT_REPLY = request(2, logprobs=2, prompt_logprobs=1, ids=(9,), frequency_penalty=0.5, seed=3)


async def disturbed(folder, fault, after, begins, *flags, **settings):
    """The reply of a lone replica that misbehaves once."""
    once = folder / f"{fault}-{after}"
    engine = fake_engines("--fault", fault, "--fault-after", after, "--fault-once", once, *flags)
    async with running_fleet(engine, **settings) as fleet:
        lines = await answer(fleet, begins)
        await until(lambda: fleet.status().replicas[0].restarts == 1)
        return lines


async def test_death_after_each_line_gives_the_undisturbed_reply(tmp_path):
    expected = oracle(SHORT_REPLY)
    replies = [disturbed(tmp_path, "die", after, SHORT_REPLY) for after in range(len(expected) + 1)]
    assert len(replies) == 8
    assert await asyncio.gather(*replies) == [expected] * 8


async def test_choices_resume_and_beams_restart(tmp_path):
    choices = request(6, n=3, logprobs=1, min_tokens=3, processor="p", grammar_kind="regex", grammar="a+")
    beams = request(4, beams=2, logprobs=1, prompt_logprobs=0)
    assert await asyncio.gather(
        disturbed(tmp_path, "die", 15, choices, "--processors", "p"), disturbed(tmp_path, "die", 14, beams)
    ) == [oracle(choices), oracle(beams)]


async def test_a_replica_that_breaks_the_protocol_is_replaced_unseen(tmp_path):
    faults = ["no-lp", "gap", "double-done", "garbage"]
    replies = await asyncio.gather(*(disturbed(tmp_path, fault, 4, SHORT_REPLY) for fault in faults))
    assert replies == [oracle(SHORT_REPLY)] * 4


async def test_a_stuck_replica_that_still_answers_pings_is_replaced(tmp_path):
    assert await disturbed(tmp_path, "stall", 4, SHORT_REPLY, stall_seconds=1) == oracle(SHORT_REPLY)


async def test_a_long_prefill_is_not_taken_for_a_hang():
    engine = fake_engines("--step-tokens", 1, "--step-delay", 0.02)
    async with running_fleet(engine, stall_seconds=2, lease_seconds=2) as fleet:
        begins = request(1, prompt=range(150))  # three seconds without a line
        assert await answer(fleet, begins) == oracle(begins)
        assert fleet.status().replicas[0].restarts == 0


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
async def test_a_stream_moves_from_a_remote_worker_that_dies_freezes_or_shuts_down(blow):
    with remote_engine("--step-delay", 0.005) as one, remote_engine("--step-delay", 0.005) as two:
        async with running_fleet(
            {"address": one.address}, {"address": two.address}, lease_seconds=2
        ) as fleet:
            await until(lambda: len(serving(fleet)) == 2)
            begins = request(200, logprobs=1)
            ticket = fleet.submit(begins)
            first = await anext(ticket)
            (one if fleet.status().replicas[0].in_flight else two).send_signal(blow)
            assert await read(ticket, first) == oracle(begins)
            assert metric(fleet, "failovers_total") == 1


async def test_a_request_that_kills_replicas_fails_alone():
    async with running_fleet(fake_engines("--poison", 666, "--step-delay", 0.002)) as fleet:
        neighbours = [request(10, seed=seed) for seed in range(6)]
        replies = await asyncio.gather(
            *(answer(fleet, begins) for begins in [*neighbours[:3], request(prompt=[666]), *neighbours[3:]]),
            return_exceptions=True,
        )
        failure = replies.pop(3)
        assert (failure.status, failure.code) == (502, "replica_failure")
        assert replies == [oracle(begins) for begins in neighbours]
        assert fleet.status().replicas[0].restarts == 3


async def test_a_reply_resumes_only_on_an_equal_replica_and_waits_up_to_the_deadline():
    with (
        remote_engine("--step-delay", 0.1) as ours,
        remote_engine("--fingerprint", "other", "--ctx", 500) as other,
    ):
        groups = {"address": ours.address}, {"address": other.address}
        async with running_fleet(groups[0], replica_wait_seconds=0.3) as fleet:
            ticket = fleet.submit(request(400))
            await anext(ticket)
            # The other joins only now, or the request might have started on it.
            await fleet.reconfigure(config_of(*groups, replica_wait_seconds=0.3))
            await until(lambda: len(serving(fleet)) == 2)
            ours.kill()
            with pytest.raises(RequestError) as waited:
                await read(ticket)
            assert waited.value.status == 503

            await asyncio.sleep(0.3)  # That wait was counted in whole ticks, and may have ended early.
            with pytest.raises(RequestError) as only_the_dead_one_could:
                fleet.submit(request(600))
            assert only_the_dead_one_could.value.status == 503
            with pytest.raises(RequestError) as none_could:
                fleet.submit(request(9000))
            assert none_could.value.status == 400
            assert await answer(fleet, request()) == oracle(request(), "other")
            assert fleet.declared.ctx == 8192


async def test_a_replica_that_is_not_exact_does_not_resume():
    async with running_fleet(
        fake_engines("--features", "prompt", "--fault", "die", "--fault-after", 2)
    ) as fleet:
        ticket = fleet.submit(request(5))
        lines = []
        with pytest.raises(RequestError, match="not exact"):
            async for more in ticket:
                lines += more
        assert [type(line) for line in lines] == [Token, Token]


async def test_a_new_request_waits_for_the_only_replica_to_restart():
    async with running_fleet(fake_engines("--start-delay", 0.3)) as fleet:
        pid = fleet.status().replicas[0].pid
        os.kill(pid, signal.SIGKILL)
        await until(lambda: not fleet.healthy)
        assert await answer(fleet, request()) == oracle(request())
        assert not is_running(pid)
        assert in_flight(fleet) == 0


async def test_restarts_back_off(tmp_path, monkeypatch):
    broken = tmp_path / "broken"
    command = ["sh", "-c", f'test -e {broken} && exit 1; exec "$@"', "sh", *fake_engines()["command"]]
    delays, sleep = [], asyncio.sleep

    async def recorded_sleep(seconds):
        if asyncio.current_task().get_name().startswith("replica"):
            delays.append(seconds)
            seconds = 0.001
        await sleep(seconds)

    monkeypatch.setattr(asyncio, "sleep", recorded_sleep)
    async with running_fleet({"command": command}) as fleet:
        broken.touch()
        os.kill(fleet.status().replicas[0].pid, signal.SIGKILL)
        await until(lambda: len(delays) >= 11)
        assert delays[:11] == [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 30, 30]
        assert fleet.status().replicas[0].problem == "it exited with code 1"
        broken.unlink()
        await until(lambda: fleet.healthy)


async def test_a_reply_that_only_an_inexact_replica_could_resume_does_not_wait_for_ever():
    with remote_engine("--step-delay", 0.01) as exact, remote_engine("--features", "prompt") as inexact:
        groups = {"address": exact.address}, {"address": inexact.address}
        async with running_fleet(groups[0]) as fleet:
            ticket = fleet.submit(request(4000))
            await anext(ticket)
            await fleet.reconfigure(config_of(*groups, replica_wait_seconds=0.3))
            await until(lambda: len(serving(fleet)) == 2)
            exact.kill()
            await until(lambda: not fleet.status().open_requests, 10)
            with pytest.raises(RequestError) as waited:
                await read(ticket)
            assert waited.value.status == 503


async def test_an_engine_that_never_sends_ready_is_given_up():
    with pytest.raises(StartupError, match=r"command-0 cannot start: .* no READY within 0.2 s"):
        async with running_fleet({"command": ["sleep", "600"]}, start_seconds=0.2):
            pass


async def test_a_replica_with_another_vocabulary_is_dropped_and_not_let_back():
    with (
        remote_engine("--model", "/mirror/ours") as ours,
        remote_engine("--model", "gpt2", "--vocab", 50_257) as other,
    ):
        async with running_fleet({"address": ours.address}, {"address": other.address}) as fleet:
            await until(lambda: len(serving(fleet)) == 2)
            await fleet.expect_vocab(VOCAB)
            for _ in range(20):  # long enough for it to be dialled again
                assert [replica.name for replica in serving(fleet)] == [ours.address]
                await asyncio.sleep(0.02)
            await until(lambda: fleet.status().replicas[1].problem)
            assert "gpt2, with 50257 token ids" in fleet.status().replicas[1].problem
            assert fleet.declared.vocab == VOCAB
