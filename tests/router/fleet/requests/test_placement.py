import asyncio

import pytest

from logitline.errors import RequestError
from logitline_protocol.lines import Begin
from tests.support.fleets import answer, metric, oracle, read, request, running_fleet
from tests.support.server import fake_engines


def loads(fleet):
    return [replica.in_flight for replica in fleet.status().replicas]


async def test_requests_go_to_the_least_loaded_and_choices_stay_together():
    async with running_fleet(fake_engines(count=2)) as fleet:
        tickets = [fleet.submit(request(n=5))]
        assert sorted(loads(fleet)) == [0, 5]
        tickets += [fleet.submit(request(seed=seed)) for seed in range(5)]
        assert loads(fleet) == [5, 5]
        tickets.append(fleet.submit([Begin(index, 4, [index, 1, 2]) for index in range(6)]))
        assert loads(fleet) == [8, 8]
        await asyncio.gather(*map(read, tickets))


@pytest.mark.parametrize(("routing", "cached"), [("prefix", 3 * 320), ("least_loaded", 2 * 320)])
async def test_prefix_routing_returns_to_the_replica_that_has_the_prefix(routing, cached):
    async with running_fleet(fake_engines(count=2), routing=routing) as fleet:
        for question in range(4):
            await answer(fleet, request(1, prompt=[*range(320), question]))
        assert metric(fleet, "cached_tokens_total") == cached


async def test_a_mixed_fleet_routes_to_a_replica_that_can():
    plain, first, full = (
        fake_engines(logprobs="none"),
        fake_engines("--logprobs", "first"),
        fake_engines(context=50),
    )
    async with running_fleet(plain, first, full) as fleet:
        longer = request(5, logprobs=1)
        tickets = [fleet.submit(longer) for _ in range(40)]
        assert loads(fleet) == [0, 0, 32]
        # The eight that wait for the only able replica hold nobody else up.
        decision = request(1, prompt=range(100), logprobs=1)
        tickets += [fleet.submit(decision), fleet.submit(request(5))]
        assert loads(fleet) == [1, 1, 32]
        expected = [oracle(longer)] * 40 + [oracle(decision), oracle(request(5))]
        assert await asyncio.gather(*map(read, tickets)) == expected

        with pytest.raises(RequestError) as refusal:
            fleet.submit(request(5, prompt=range(100), logprobs=1))
        assert refusal.value.status == 400
        assert all(
            reason in refusal.value.message for reason in ["logprobs=none", "logprobs=first", "is 50 tokens"]
        )
        assert (fleet.declared.ctx, fleet.declared.logprobs) == (8192, "all")


async def test_all_prompts_of_a_request_run_on_one_fingerprint():
    async with running_fleet(fake_engines("--fingerprint", "a"), fake_engines("--fingerprint", "b")) as fleet:
        begins = [Begin(index, 2, [index]) for index in range(100)]
        ticket = fleet.submit(begins)
        assert await read(ticket) == oracle(begins, ticket.fingerprint)


async def test_a_small_request_does_not_wait_for_all_of_a_bulk_one():
    async with running_fleet(fake_engines("--slots", 2, "--step-delay", 0.002)) as fleet:
        bulk = fleet.submit([Begin(index, 8, [index]) for index in range(2000)])
        await answer(fleet, request())
        assert fleet.status().open_requests == 1
        bulk.close()
