"""Today's router, with an engine that speaks only the released protocol."""

import contextlib
import sys

import pytest

from tests.release import strict_engine
from tests.release.pins import Pins
from tests.release.replies import lasting
from tests.support.api import CHAT, COMPLETIONS
from tests.support.server import fake_engines, serve, wait_for

PINS = Pins("old_engine")

LONG_TEXT = "Water boils at 100 °C, and 1234 @people know it. " * 150
BIAS = {str(token): token % 7 - 3.5 for token in range(100, 5000)}
WORDS = [f"@word {number}, é" for number in range(800)]
DRAW = {"prompt": "The capital of France is", "n": 3, "max_tokens": 4, "seed": -3}
SHAPED = {"temperature": 0.7, "top_k": 9, "top_p": 0.9, "min_p": 1e-7, "repetition_penalty": 1.1}
SHAPED |= {"frequency_penalty": -0.5, "presence_penalty": 2, "min_tokens": 1, "stop_token_ids": [7]}
SHAPED |= {"custom_logit_processor": "mine", "custom_params": {"a": "@1 b"}, "cache_salt": "@1"}
QUESTION = {
    "type": "choice",
    "instructions": "Which?",
    "choices": [{"value": "Billing"}, {"value": "Paris 1"}],
}
# Each has something large that several sequences share.
REQUESTS = {
    "long prompt": (COMPLETIONS, DRAW | SHAPED | {"prompt": LONG_TEXT, "logprobs": 1}),
    "large bias": (COMPLETIONS, DRAW | {"prompt": ["a", "b"], "logit_bias": BIAS}),
    "many ids": (
        COMPLETIONS,
        DRAW | {"allowed_token_ids": [*range(1000, 6000)], "stop_token_ids": [*range(3000, 6000)]},
    ),
    "long grammar": (COMPLETIONS, DRAW | {"structured_outputs": {"choice": WORDS}}),
    "prompt logprobs": (COMPLETIONS, DRAW | {"n": 2, "prompt_logprobs": 1, "logprob_token_ids": [9]}),
    "beams": (
        COMPLETIONS,
        DRAW | {"prompt": LONG_TEXT, "use_beam_search": True, "stop": ["a,b", "@1"], "length_penalty": 0.5},
    ),
    "chat": (
        CHAT,
        {"messages": [{"role": "user", "content": LONG_TEXT}], "n": 2, "max_tokens": 2, "seed": 1}
        | {"response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": WORDS}}}},
    ),
    "generate": (
        "/generate",
        {
            "text": ["a", "b", "c"],
            "sampling_params": {"max_new_tokens": 2, "sampling_seed": 1, "logit_bias": BIAS},
        },
    ),
    "score": ("/v1/score", {"query": LONG_TEXT, "items": ["a", "b"], "label_token_ids": [7042, [7268, 30]]}),
    "decisions": ("/v1/decisions", {"input": LONG_TEXT, "questions": [QUESTION, QUESTION]}),
}


@contextlib.contextmanager
def fleet(folder, *others):
    old = {"command": [sys.executable, "-I", strict_engine.__file__, folder]}
    with serve({"replicas": [old, *others]}) as server:
        yield server


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("strict")


@pytest.fixture(scope="module")
def router(folder):
    with fleet(folder) as server:
        yield server


def served(router, folder, path, body):
    status, reply = router.call(path, body)
    refused = folder / "refused"
    assert not refused.exists(), refused.read_text()
    assert status == 200, reply
    return lasting(reply)


@pytest.mark.parametrize("name", REQUESTS)
def test_an_old_engine_gets_each_request_whole(router, folder, name):
    PINS.hold(name, served(router, folder, *REQUESTS[name]))


def test_a_reply_resumes_on_an_old_engine(router, folder):
    (folder / "die").touch()
    PINS.hold("long prompt", served(router, folder, *REQUESTS["long prompt"]))
    assert router.status()["replicas"][0]["restarts"] == 1


def test_an_old_engine_is_flushed_and_updated(router, folder):
    assert served(router, folder, "/flush_cache", {})["success"]
    for version in "a b", "default":
        served(router, folder, "/update_weights_from_disk", {"model_path": "/a b", "weight_version": version})
        assert [replica["weight_version"] for replica in router.serving()] == [version]


def test_an_old_engine_shares_a_request_with_a_new_one(tmp_path):
    with fleet(tmp_path, fake_engines("--fingerprint", "01d", "--slots", 8)) as router:
        wait_for(lambda: len(router.serving()) == 2)
        prompts = [LONG_TEXT[:2000], "a", "b", "c"]
        served(router, tmp_path, COMPLETIONS, DRAW | {"prompt": prompts, "n": 6, "logit_bias": BIAS})
        assert [(each["served"] > 0, each["restarts"]) for each in router.serving()] == [(True, 0)] * 2


@pytest.mark.parametrize(
    "line",
    [
        "SHARE 1 5,6",
        "UNSHARE 1",
        "HELLO 1 features=share",
        "BGEN 1 2 @1",
        "BGEN 1 2 @1,5",
        "BGEN 1 2 bias=@1 5",
        "BGEN 1 2 grammar_kind=regex grammar=@1 5",
        "BGEN 1 2 end_ids=2 5",
        "BGEN 1 2 seed=1 seed=1 5",
        "LOAD 1 model=a weight_version=b tokenizer=c",
    ],
)
def test_the_old_engine_refuses_what_the_release_lacks(line):
    with pytest.raises(ValueError):
        strict_engine.answer(line)
