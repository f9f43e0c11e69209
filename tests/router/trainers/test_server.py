from pathlib import Path

import pytest
from aiohttp import web

from logitline.errors import RequestError
from logitline.trainers.grpo_settings import rollout_seed, sampling_params
from logitline.trainers.server import PROMPTS_PER_REQUEST, Policy, RolloutServer
from tests.support.api import running_api
from tests.support.mock_server import mock_server
from tests.support.server import fake_engines
from tests.support.training import PROMPT, Oracle, write_adapter

KEY = "key-of-the-admin"
SAMPLING = sampling_params({"max_new_tokens": 4})


@pytest.fixture(scope="module")
def url():
    with running_api(fake_engines(), admin_key=KEY) as api:
        yield api.url


@pytest.fixture
def server(url):
    return RolloutServer(f"{url}/v1/", KEY)


@pytest.fixture
def weights(server, tmp_path):
    return server.load_weights(tmp_path)


def test_rollouts_come_from_the_weights_and_adapter_that_were_loaded(server, weights, tmp_path):
    def check(policy, oracle):
        [rollout] = server.roll_out(policy, [PROMPT], [1], SAMPLING)
        assert len(rollout.ids) == 4
        assert rollout.logprobs == oracle.logprobs(PROMPT + rollout.ids, len(PROMPT))

    check(weights, Oracle(tmp_path))
    for content in ["first", "second"]:
        adapter = server.load_adapter("policy", Path(write_adapter(tmp_path / content, content)))
        check(adapter, Oracle(tmp_path, content))


def test_a_row_keeps_its_seed_in_a_batch_of_several_requests(server, weights):
    seeds = [rollout_seed(0, "train", 0, row) for row in range(PROMPTS_PER_REQUEST + 2)]
    rollouts = server.roll_out(weights, [PROMPT] * len(seeds), seeds, SAMPLING)
    assert len(rollouts) == len(seeds)
    assert rollouts[-3:] == server.roll_out(weights, [PROMPT] * 3, seeds[-3:], SAMPLING)
    assert rollouts[-1] != rollouts[-2]


def test_rollouts_from_someone_elses_weights_are_refused(server, weights, tmp_path_factory):
    server.load_weights(tmp_path_factory.mktemp("theirs"))
    with pytest.raises(RequestError, match="someone else has updated"):
        server.roll_out(weights, [PROMPT], [1], SAMPLING)


def test_rollouts_from_someone_elses_adapter_are_refused(server, tmp_path):
    ours = server.load_adapter("policy", Path(write_adapter(tmp_path / "ours", "ours")))
    server.load_adapter("policy", Path(write_adapter(tmp_path / "theirs", "theirs")))
    with pytest.raises(RequestError, match="replaced the adapter 'policy'"):
        server.roll_out(ours, [PROMPT], [1], SAMPLING)


def test_a_refusal_names_its_route(url, tmp_path):
    with pytest.raises(RequestError, match="/update_weights_from_disk") as refusal:
        RolloutServer(url).load_weights(tmp_path)
    assert refusal.value.status == 401


def test_a_full_queue_is_tried_again_and_an_aborted_rollout_is_an_error(tmp_path):
    replies = [
        web.Response(status=429, headers={"Retry-After": "0"}),
        web.json_response([{"meta_info": {"finish_reason": {"type": "abort"}}}]),
    ]

    async def handler(request, body):
        return replies.pop(0)

    with mock_server(handler) as url, pytest.raises(RequestError, match="aborted"):
        RolloutServer(url).roll_out(Policy(tmp_path, "1"), [PROMPT], [1], SAMPLING)
