"""Requests that go on under other weights, and the routed experts that must follow them."""

import asyncio
import os
import random
import signal

import pytest

from logitline.errors import RequestError
from logitline.fleet import segments
from logitline_protocol.fake import FINGERPRINT, FakeModel, adapter_digest, loaded_fingerprint
from logitline_protocol.lines import Experts, Logprob, Token
from tests.support.fleets import in_flight, oracle, read, request, running_fleet, serving, until
from tests.support.server import fake_engines

ROUTING = ("--routing", "3,2")
PACED = fake_engines("--slots", 4, "--step-delay", 0.002, *ROUTING, count=2)


def folder(tmp_path, name):
    (tmp_path / name).mkdir()
    return str(tmp_path / name)


def check(ticket, lines, begin, weights, adapters=None):
    """Each token against the model that its segment names. Gives the segments."""
    own = [line for line in lines if line.slot == begin.slot]
    tokens = [line.id for line in own if isinstance(line, Token)]
    scores = [line.scores for line in own if isinstance(line, Logprob)]
    routed = {line.position: line.ids for line in own if isinstance(line, Experts)}
    assert len(tokens) == begin.max_new
    if begin.params.experts is not None:
        assert [line.position for line in own if isinstance(line, Experts)] == [
            *range(len(begin.ids) + len(tokens) - 1)
        ]
    found = segments(ticket.bindings, begin.slot, begin.params.adapter, len(tokens))
    assert [0, *(segment.end for segment in found)] == [*(segment.start for segment in found), len(tokens)]
    for number, segment in enumerate(found):
        model, adapter = FakeModel(weights[segment.version], routed=6), adapters[number] if adapters else ""
        for index in range(segment.start, segment.end):
            context = [*begin.ids, *tokens[:index]]
            assert scores[index] == model.scores(context, tokens[index], adapter=adapter)
            assert not routed or routed[len(context) - 1] == model.experts(context, adapter)
    return found


async def test_every_token_is_of_the_version_that_it_names_through_updates_and_deaths(tmp_path):
    rng, weights = random.Random(0), {"default": FINGERPRINT}
    async with running_fleet(PACED) as fleet:
        requests = [
            request(300, [n, 9], n=1 + n % 3, logprobs=0, experts=0 if n % 2 else None) for n in range(6)
        ]
        tickets = list(map(fleet.submit, requests))
        reading = asyncio.gather(*map(read, tickets))
        for version in "123":
            await asyncio.sleep(rng.uniform(0.03, 0.06))
            path = folder(tmp_path, version)
            weights[version] = loaded_fingerprint(path)
            await fleet.update_weights(path, version, keep=True)
            if version == "2":
                os.kill(serving(fleet)[0].pid, signal.SIGKILL)
        found = [
            check(ticket, lines, begin, weights)
            for ticket, lines, begins in zip(tickets, await reading, requests, strict=True)
            for begin in begins
        ]
        assert max(map(len, found)) > 1


async def test_a_pause_keeps_requests_for_the_weights_and_the_adapter_of_its_end(tmp_path):
    adapter, path = tmp_path / "adapter", folder(tmp_path, "1")
    async with running_fleet(PACED) as fleet:
        adapter.write_bytes(b"first")
        await fleet.load_adapter("a", str(adapter))
        [begin] = request(300, logprobs=0, adapter="a")
        ticket = fleet.submit([begin])
        await until(lambda: ticket.unread)
        await fleet.pause("keep")
        await until(lambda: not in_flight(fleet))
        adapter.write_bytes(b"second")
        await fleet.load_adapter("a", str(adapter))
        await fleet.update_weights(path, "1")
        delivered = len(ticket.unread) // 2
        fleet.resume()
        weights = {"default": FINGERPRINT, "1": loaded_fingerprint(path)}
        digests = [adapter_digest(b"first"), adapter_digest(b"second")]
        found = check(ticket, await read(ticket), begin, weights, digests)
        assert [(each.version, each.end) for each in found] == [("default", delivered), ("1", 300)]


async def test_a_pause_that_keeps_changes_nothing_without_an_update():
    async with running_fleet(PACED) as fleet:
        ticket = fleet.submit(request(200, n=2))
        await until(lambda: ticket.unread)
        await fleet.pause("keep")
        fleet.resume()
        assert (await read(ticket))[:200] == oracle(request(200))[:200]
        assert len(ticket.bindings) == 1


async def test_weights_that_cannot_be_read_interrupt_nothing(tmp_path):
    async with running_fleet(PACED) as fleet:
        ticket = fleet.submit(request(200))
        with pytest.raises(RequestError, match="does not exist"):
            await fleet.update_weights(str(tmp_path / "absent"), "1", keep=True)
        assert await read(ticket) == oracle(request(200))


async def test_prompt_logprobs_that_have_begun_end_under_the_same_weights(tmp_path):
    async with running_fleet(fake_engines("--step-tokens", 1, "--step-delay", 0.002)) as fleet:
        begins = request(0, range(200), prompt_logprobs=0)
        ticket = fleet.submit(begins)
        await until(lambda: ticket.unread)
        await fleet.update_weights(folder(tmp_path, "1"), "1", keep=True)
        assert await read(ticket) == oracle(begins)


@pytest.mark.parametrize("lines", range(1, 12))
async def test_routed_experts_survive_a_death_after_any_line(tmp_path, lines):
    fault = ("--fault", "die", "--fault-after", lines, "--fault-once", tmp_path / "once")
    async with running_fleet(fake_engines(*ROUTING, *fault)) as fleet:
        [begin] = request(3, logprobs=0, experts=0)
        ticket = fleet.submit([begin])
        check(ticket, await read(ticket), begin, {"default": FINGERPRINT})
        assert (tmp_path / "once").exists()


async def test_a_beam_search_ends_under_the_weights_that_it_started_on(tmp_path):
    async with running_fleet(PACED) as fleet:
        ticket = fleet.submit(begins := request(100, beams=2))
        await fleet.update_weights(folder(tmp_path, "1"), "1", keep=True)
        assert await read(ticket) == oracle(begins)
