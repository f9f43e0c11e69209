import pytest

from logitline.fleet.rules.declared import first_unmet
from logitline.fleet.rules.prompts import group_numbers
from logitline.fleet.rules.routing import Trail, prefix_blocks
from logitline_protocol.lines import Begin, Params, Ready, Share, Unshare
from logitline_protocol.links import StdioLink
from logitline_protocol.shared import Ids, shared, shared_ids
from tests.support.fleets import answer, in_flight, oracle, read, request, running_fleet, until
from tests.support.server import fake_engines

QUERY = shared_ids(list(range(300)))
PARAMS = Params(stop_ids=shared(tuple(range(200))))


def batch(count, max_new=2):
    return [Begin(index, max_new, Ids(QUERY, [index]), PARAMS) for index in range(count)]


@pytest.fixture
def sent(monkeypatch):
    commands, send = [], StdioLink.send
    monkeypatch.setattr(StdioLink, "send", lambda link, lines: (commands.extend(lines), send(link, lines)))
    return lambda kind: [command.number for command in commands if isinstance(command, kind)]


@pytest.mark.parametrize(
    ("engine", "shares"), [(fake_engines(features=["exact"]), 2), (fake_engines("--features", "exact"), 0)]
)
async def test_a_value_goes_once_to_an_engine_that_shares_and_is_taken_back(sent, engine, shares):
    async with running_fleet(engine) as fleet:
        assert await answer(fleet, batch(50)) == oracle(batch(50))
        await until(lambda: sent(Unshare) == sent(Share))
        assert len(sent(Share)) == shares


async def test_shared_values_follow_a_request_to_its_next_replica(sent, tmp_path):
    engine = fake_engines("--fault", "die", "--fault-after", 7, "--fault-once", tmp_path / "once")
    async with running_fleet(engine) as fleet:
        assert await answer(fleet, batch(3, 5)) == oracle(batch(3, 5))
        assert len(sent(Share)) == 4


async def test_a_shared_run_fills_the_queue_only_once():
    async with running_fleet(fake_engines(), max_queued_tokens=1000) as fleet:
        fleet.pause()
        fleet.submit(batch(100))
        fleet.submit(request())
        assert fleet.status().queued_tokens == 300 + 100 + 3


async def test_long_lines_count_as_many_against_a_slow_reader():
    async with running_fleet(fake_engines("--step-delay", 0.002), max_unread_lines=100) as fleet:
        begins = request(40, logprobs=640)  # 80 lines
        ticket = fleet.submit(begins)
        await until(lambda: in_flight(fleet) == 0)
        assert fleet.status().open_requests == 1
        assert await read(ticket) == oracle(begins)


@pytest.mark.parametrize(
    ("last", "key"),
    [
        (Begin(3, 2, [400], PARAMS), "prompt"),
        (Begin(3, 2, Ids(QUERY, [1, 2]), PARAMS), "max_new"),
        (Begin(3, 3, Ids(QUERY, [1]), PARAMS), "max_new"),
        (Begin(3, 2, [1], Params(logprobs=0)), "logprobs"),
    ],
)
def test_the_last_sequence_of_a_batch_is_checked_like_the_first(last, key):
    ready = Ready(slots=1, ctx=302, vocab=400, logprobs="none")
    assert first_unmet(ready, batch(3)) is None
    assert first_unmet(ready, [*batch(3), last]).key == key


def test_choices_stay_together_but_an_endlessly_repeated_prompt_does_not():
    assert set(group_numbers(request(n=600))) == {0}
    assert set(group_numbers([Begin(index, 1, Ids(QUERY, [7])) for index in range(600)])) == {0, 1, 2}
    assert group_numbers(batch(3)) == [0, 1, 2]


def test_the_blocks_of_a_shared_run_are_reused_and_are_those_of_a_plain_prompt():
    trail, reused = Trail(), []
    for tail, salt in ((1, ""), (2, ""), (2, "other")):
        begin = Begin(0, 1, Ids(QUERY, [tail] * 40), Params(salt=salt))
        trail.advance(begin)
        assert trail.blocks == prefix_blocks(Begin(0, 1, list(begin.ids), begin.params))
        reused.append(trail.reused)
    assert reused == [0, 9, 0]
