"""A reply without a length of its own, on replicas whose contexts differ."""

import asyncio

import pytest

from logitline.errors import RequestError
from logitline.fleet.rules.declared import Needs
from logitline_protocol.lines import Ready
from tests.support.fleets import metric, oracle, read, remote_engine, request, running_fleet, serving, until
from tests.support.server import fake_engines


def ready(ctx, fingerprint="a", features=("exact", "beams"), **keys):
    keys = {"slots": 1, "vocab": 9, "logprobs": "all"} | keys
    return Ready(ctx=ctx, fingerprint=fingerprint, features=frozenset(features), **keys)


@pytest.mark.parametrize(
    ("narrow", "wide", "params", "allowed"),
    [
        (ready(10), ready(20), {}, True),
        (ready(3), ready(20), {}, True),
        (ready(2), ready(20), {}, False),
        (ready(10), ready(20), {"min_tokens": 8}, True),
        (ready(10), ready(20), {"min_tokens": 9}, False),
        (ready(10), ready(20), {"beams": 2}, False),
        (ready(10), ready(20, "b"), {}, False),
        (ready(10), ready(20, weight_version="v1"), {}, False),
        (ready(10), ready(20, features=()), {}, False),
        (ready(10, features=()), ready(20), {}, False),
        (ready(10, logprobs="none"), ready(20), {"logprobs": 0}, False),
        (ready(10), ready(20, logprobs="none"), {"logprobs": 0}, False),
    ],
)
def test_a_narrower_replica_starts_only_what_a_wider_one_can_take_over(narrow, wide, params, allowed):
    assert Needs(request(17, **params), open_ended=True).allow(narrow, [narrow, wide]) == allowed
    assert not Needs(request(17, **params), open_ended=False).allow(narrow, [narrow, wide])


async def test_a_reply_that_outgrows_its_replica_moves_on_unseen():
    async with running_fleet(fake_engines("--ctx", 12), fake_engines("--ctx", 20)) as fleet:
        requests = [request(17, n=2, seed=seed, logprobs=1, prompt_logprobs=0) for seed in range(4)]
        tickets = [fleet.submit(begins, open_ended=True) for begins in requests]
        assert [replica.in_flight for replica in serving(fleet)] == [4, 4]
        assert await asyncio.gather(*map(read, tickets)) == list(map(oracle, requests))
        assert [(replica.served, replica.restarts) for replica in serving(fleet)] == [(4, 0), (8, 0)]
        assert (metric(fleet, "failovers_total"), metric(fleet, "generated_tokens_total")) == (0, 8 * 17)


async def test_while_the_wider_is_down_a_reply_ends_by_itself_or_fails_but_is_never_cut():
    with remote_engine("--ctx", 20) as wide:
        groups = fake_engines("--ctx", 12), {"address": wide.address}
        async with running_fleet(*groups, replica_wait_seconds=0.1) as fleet:
            await until(lambda: len(serving(fleet)) == 2)
            wide.kill()
            await until(lambda: len(serving(fleet)) == 1)
            last_that_fits = oracle(request(17))[9].id
            stopping = request(17, stop_ids=(last_that_fits,))
            assert await read(fleet.submit(stopping, open_ended=True)) == oracle(stopping)
            with pytest.raises(RequestError) as waited:
                await read(fleet.submit(request(17), open_ended=True))
            assert waited.value.status == 503
