"""Requests are checked against what the replicas really declare, through the real router."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from logitline_protocol.fake import FakeModel
from tests.support.server import fake_engines, serve, to_toml, wait_for

FIRST_ONLY = fake_engines("--logprobs", "first", "--slots", 4, "--step-delay", 0.02)
PROMPTS = [[10, 20, index] for index in range(4)]


@pytest.fixture(scope="module")
def router():
    with serve({"replicas": [FIRST_ONLY]}) as server:
        yield server


@pytest.fixture
def on(router):
    """One router serves all tests, each with the replicas that it names."""

    def replace_replicas(*replicas):
        config, reloads = {"replicas": replicas}, router.log.count("Reloaded")
        if to_toml(config) != router.config_path.read_text():
            router.write_config(config)
            wait_for(lambda: router.log.count("Reloaded") > reloads)
            wait_for(lambda: not any("outgoing" in each["name"] for each in router.status()["replicas"]))
            wait_for(lambda: len(router.serving()) == sum(group.get("count", 1) for group in replicas))
        return router

    return replace_replicas


def complete(server, prompt, **fields):
    body = {
        "prompt": prompt,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        "ignore_eos": True,
    }
    return server.call("/v1/completions", body | fields)


def assert_own_logprobs(server, prompt, max_tokens):
    status, reply = complete(server, prompt, max_tokens=max_tokens, logprobs=3)
    assert status == 200, reply
    [choice] = reply["choices"]
    ids, logprobs = choice["token_ids"], choice["logprobs"]
    expected = [FakeModel().scores(prompt + ids[:index], ids[index], 3) for index in range(max_tokens)]
    assert logprobs["token_logprobs"] == [scores.logprob for scores in expected]
    for top, scores in zip(logprobs["top_logprobs"], expected, strict=True):
        assert [top[f"token_id:{token}"] for token in scores.top_ids] == scores.top_logprobs


def all_at_once(server, max_tokens):
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        list(pool.map(lambda prompt: assert_own_logprobs(server, prompt, max_tokens), PROMPTS))


def test_a_one_token_decision_has_its_logprobs(on):
    assert_own_logprobs(on(FIRST_ONLY), PROMPTS[0], 1)


def test_four_decisions_at_once_each_have_their_own_entries(on):
    all_at_once(on(FIRST_ONLY), 1)


def test_a_longer_reply_is_served_when_logprobs_are_not_asked_for(on):
    status, reply = complete(on(FIRST_ONLY), PROMPTS[0], max_tokens=3)
    assert (status, len(reply["choices"][0]["token_ids"]), reply["choices"][0]["logprobs"]) == (200, 3, None)


def test_a_longer_reply_with_logprobs_is_refused_with_the_way_out_and_no_replica_notices(on):
    server = on(FIRST_ONLY)
    [before] = server.serving()
    status, reply = complete(server, PROMPTS[0], max_tokens=3, logprobs=1)
    assert (status, reply["error"]["param"]) == (400, "logprobs")
    assert all(part in reply["error"]["message"] for part in ["logprobs=first", "slots=4", "max_tokens=1"])
    assert server.serving()[0]["served"] == before["served"]


def test_any_request_for_logprobs_is_refused_by_a_fleet_that_has_none(on):
    status, reply = complete(on(fake_engines("--logprobs", "none")), PROMPTS[0], max_tokens=1, logprobs=0)
    assert status == 400 and "logprobs=none" in reply["error"]["message"]


def test_an_engine_that_omits_lp_lines_gives_an_error_and_never_a_null(on):
    status, reply = complete(on(fake_engines("--fault", "no-lp")), PROMPTS[0], max_tokens=1, logprobs=1)
    assert (status, reply["error"]["code"]) == (502, "replica_failure")
    assert "no LP line" in reply["error"]["message"]


def test_two_replicas_without_batch_slots_both_give_logprobs_and_queue_the_rest(on):
    server = on(fake_engines("--slots", 0, "--step-delay", 0.02, count=2))
    all_at_once(server, 3)
    served = [replica["served"] for replica in server.serving()]
    assert sum(served) == 4 and min(served) > 0
