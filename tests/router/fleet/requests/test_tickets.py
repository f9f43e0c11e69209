import asyncio
import threading

import pytest

from logitline.errors import RequestError
from logitline_protocol.lines import Begin, Done, Logprob, Token
from tests.support.fleets import answer, in_flight, metric, oracle, read, request, running_fleet, until
from tests.support.server import fake_engines

SLOW = fake_engines("--slots", 2, "--step-delay", 0.005, "--step-tokens", 1)
ENDLESS = 8000


async def test_closing_frees_slots_while_queued_in_prefill_and_in_decode():
    async with running_fleet(SLOW) as fleet:
        decoding = fleet.submit(request(ENDLESS))
        await anext(decoding)
        others = [fleet.submit(request(4, prompt=[index] * ENDLESS, n=4)) for index in range(3)]
        assert fleet.status().queued_requests == 2
        for ticket in [decoding, *others, decoding]:
            ticket.close()
        await until(lambda: in_flight(fleet) == 0, seconds=10)
        status = fleet.status()
        assert (status.open_requests, status.queued_requests, status.queued_tokens) == (0, 0, 0)
        assert metric(fleet, 'requests_total{outcome="cancelled"}') == 4
        assert await answer(fleet, request()) == oracle(request())


async def test_stop_ends_one_sequence_with_only_its_done_and_leaves_the_other():
    async with running_fleet(SLOW) as fleet:
        begins = [Begin(0, ENDLESS, [1]), Begin(1, 20, [2])]
        ticket = fleet.submit(begins)
        first = [line for line in await anext(ticket) if line.slot == 1]
        await until(lambda: ticket.unread)
        ticket.stop(0)
        done, *other = await read(ticket, first)
        assert (type(done), done.slot, done.reason) == (Done, 0, "cancel")
        assert other == oracle(begins[1:])


async def test_abort_ends_running_and_queued_sequences_with_what_they_have():
    async with running_fleet(SLOW) as fleet:
        running = fleet.submit(request(ENDLESS, n=4, logprobs=0))
        queued = fleet.submit(request(ENDLESS))
        first = await anext(running)
        fleet.abort_all()
        lines = await read(running, first)
        ends = [line for line in lines if isinstance(line, Done)]
        assert [(end.slot, end.reason) for end in ends] == [(slot, "cancel") for slot in range(4)]
        kinds = [type(line) for line in lines]
        assert 0 < kinds.count(Token) == kinds.count(Logprob) == sum(end.generated for end in ends)
        assert await read(queued) == [Done(0, "cancel")]
        await until(lambda: in_flight(fleet) == 0, seconds=10)


async def test_a_reader_that_falls_behind_gives_up_its_slot_and_loses_nothing():
    async with running_fleet(fake_engines("--step-delay", 0.005), max_unread_lines=20) as fleet:
        begins = request(200, n=2, logprobs=1)
        ticket = fleet.submit(begins)
        await until(lambda: in_flight(fleet) == 0)
        assert fleet.status().open_requests == 1
        assert len(ticket.unread) < len(oracle(begins))
        assert await read(ticket) == oracle(begins)


async def test_the_queue_is_bounded_in_requests_and_in_tokens():
    async with running_fleet(
        fake_engines("--slots", 0), max_queued_requests=3, max_queued_tokens=100
    ) as fleet:

        def refused(begins):
            with pytest.raises(RequestError) as refusal:
                fleet.submit(begins)
            return refusal.value.status, refusal.value.retry_after

        admitted = [request(), request(prompt=range(90))]  # one runs and one waits
        tickets = [fleet.submit(begins) for begins in admitted]
        assert refused(request(prompt=range(11))) == (429, 1)
        admitted += [request(seed=1), request(seed=2)]
        tickets += [fleet.submit(begins) for begins in admitted[2:]]
        assert refused(request(prompt=[1])) == (429, 1)
        assert await asyncio.gather(*map(read, tickets)) == [oracle(begins) for begins in admitted]


async def test_an_engines_error_fails_its_request_alone():
    async with running_fleet(fake_engines()) as fleet:
        masked = fleet.submit(request(n=2, allowed=(2,), stop_ids=(2,), min_tokens=2))
        neighbour = fleet.submit(request())
        with pytest.raises(RequestError) as failure:
            await read(masked)
        assert (failure.value.status, failure.value.code) == (400, "numeric")
        assert await read(neighbour) == oracle(request())
        assert fleet.status().replicas[0].restarts == 0


async def test_prompts_too_long_for_one_message_all_arrive():
    async with running_fleet(fake_engines("--step-tokens", 8000)) as fleet:
        begins = request(1, prompt=range(8000), n=20)
        assert await answer(fleet, begins) == oracle(begins)


async def test_closing_the_fleet_fails_open_requests():
    async with running_fleet(SLOW) as fleet:
        ticket = fleet.submit(request(ENDLESS))
    with pytest.raises(RequestError, match="shutting down"):
        await read(ticket)
    with pytest.raises(RequestError):
        fleet.submit(request())


def test_a_fleet_runs_on_a_loop_in_another_thread():
    async def use():
        async with running_fleet(fake_engines()) as fleet:
            replies.append(await answer(fleet, request()))

    replies = []
    thread = threading.Thread(target=asyncio.run, args=(use(),))
    thread.start()
    thread.join(60)
    assert replies == [oracle(request())]
