import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from logitline.api.routes import ROUTES
from logitline.api.weights import TRANSFER_PATHS
from tests.support.api import COMPLETIONS, running_api
from tests.support.server import fake_engines

ENDLESS = {"max_new_tokens": 8000, "ignore_eos": True}
ADMIN_PATHS = {
    *("/abort_request", "/abort_requests", "/flush_cache", "/reset_prefix_cache"),
    *("/pause_generation", "/continue_generation", "/pause", "/resume"),
    *("/update_weights_from_disk", "/update_weights", *TRANSFER_PATHS),
    *("/load_lora_adapter", "/unload_lora_adapter", "/v1/load_lora_adapter", "/v1/unload_lora_adapter"),
}


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as pool:
        yield pool


def test_the_information_routes_describe_the_model(api):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    [model] = api.ok("/v1/models")["data"]
    assert (model["id"], model["root"], model["max_model_len"]) == (name, name, 512)
    info = api.ok("/model_info")
    assert (info["model_path"], info["tokenizer_path"], info["weight_version"]) == (name, name, "default")
    assert api.ok("/get_model_info") == info
    assert "logitline_" in api.send("/metrics").text
    api.refuses("/detokenize", {"tokens": [49_200]}, "tokens")


def test_before_a_replica_has_spoken_the_answer_is_503(api, monkeypatch):
    monkeypatch.setattr(api.service.fleet, "declared", None)
    monkeypatch.setattr(type(api.service.fleet), "healthy", False)
    for response in api.send("/health"), api.send(COMPLETIONS, {"prompt": "a"}):
        assert (response.status, response.headers["Retry-After"]) == (503, "1")


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.path)
def test_each_route_takes_only_its_keys(api, route):
    method = route.methods[-1]

    def refusal(key):
        status = api.send(route.path, b"{" if method == "POST" else None, key=key, method=method).status
        return status if status in (401, 403) else None

    with api.configured(api_key="user", admin_key="root"):
        found = [refusal(key) for key in (None, "usé", "user", "root")]
    if route.path == "/health":
        assert found == [None] * 4
    else:
        assert found == [401, 401, 403 if route.path in ADMIN_PATHS else None, None]


def test_the_api_key_never_stands_in_for_a_missing_admin_key(api):
    with api.configured(api_key="user"):
        api.error("/flush_cache", None, 403, key="user")
    with api.configured(admin_key="root"):
        api.error("/flush_cache", None, 401)
        api.ok("/v1/models")


def test_an_aborted_request_returns_its_partial_output(slow_api, pool):
    body = {"text": ["a", "b"], "rid": ["first", "second"], "return_logprob": True}
    body["sampling_params"] = [ENDLESS | {"sampling_seed": 1}] * 2
    pending = pool.submit(slow_api.ok, "/generate", body)
    slow_api.wait_for_requests(1)
    slow_api.choices(prompt="c", max_tokens=3)  # three steps, in which the others make tokens too
    assert slow_api.ok("/abort_request", {"rid": "first"})["success"]
    slow_api.choices(prompt="c", max_tokens=3)
    slow_api.ok("/abort_request", {"abort_all": True})
    first, second = pending.result()
    assert first["meta_info"]["finish_reason"] == second["meta_info"]["finish_reason"] == {"type": "abort"}
    assert (
        0
        < len(first["output_ids"])
        == len(first["meta_info"]["output_token_logprobs"])
        < len(second["output_ids"])
    )
    assert not slow_api.ok("/abort_request", {"rid": "first"})["success"]


def test_a_stream_is_aborted_by_its_id(slow_api):
    body = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with slow_api.open_socket(COMPLETIONS, body) as connection, connection.makefile() as lines:
        frames = (line[6:].strip() for line in lines if line.startswith("data: "))
        slow_api.ok("/abort_request", {"rid": json.loads(next(frames))["id"]})
        *_, last = iter(frames.__next__, "[DONE]")
    assert json.loads(last)["choices"][0]["finish_reason"] == "abort"


def test_a_pause_holds_requests_until_it_ends(api, pool):
    api.ok("/pause_generation", method="POST")
    try:
        pending = pool.submit(api.choices, prompt="a")
        api.wait_for_requests(1)
        assert api.in_flight() == 0
    finally:
        api.ok("/continue_generation", {})
    assert pending.result()[0]["text"]


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        (
            COMPLETIONS,
            {"prompt": "a b", "echo": True, "logprobs": 1, "prompt_logprobs": 1},
            '"token_logprobs":[null,null]',
        ),
        (COMPLETIONS, {"prompt": "a", "use_beam_search": True, "n": 2}, '"index":1,"finish_reason":"abort"'),
        ("/generate", {"input_ids": [5, 6], "return_logprob": True, "logprob_start_len": 0}, "[null,6,null]"),
        ("/v1/score", {"items": ["a"], "label_token_ids": [1]}, '"code":"aborted"'),
    ],
)
def test_a_request_aborted_before_it_ran_keeps_its_shape(api, pool, path, body, expected):
    api.ok("/pause_generation", {})
    try:
        pending = pool.submit(api.send, path, body)
        api.wait_for_requests(1)
        api.ok("/abort_request", {"abort_all": True})
    finally:
        api.ok("/continue_generation", {})
    assert expected in pending.result().text


def test_a_flush_empties_the_prefix_cache(api):
    def cached():
        return api.ok("/generate", {"input_ids": [11] * 100})["meta_info"]["cached_tokens"]

    cached()
    assert cached() > 0
    api.ok("/flush_cache")
    assert cached() == 0


def test_replies_name_the_weights_that_made_them(tmp_path):
    with running_api(fake_engines()) as api:
        before = api.ok(COMPLETIONS, {"prompt": "a", "seed": 1})
        failure = api.send("/update_weights_from_disk", {"model_path": str(tmp_path / "missing")})
        assert (failure.status, json.loads(failure.text)["success"]) == (400, False)
        assert api.choices(prompt="a", seed=1) == before["choices"]
        assert api.ok("/update_weights_from_disk", {"model_path": str(tmp_path), "weight_version": "7"})[
            "success"
        ]
        after = api.ok(COMPLETIONS, {"prompt": "a", "seed": 1})
        assert after["weight_version"] == api.ok("/model_info")["weight_version"] == "7"
        assert after["system_fingerprint"] != before["system_fingerprint"]
        unnamed = api.ok("/update_weights_from_disk", {"model_path": str(tmp_path)})["weight_version"]
        assert api.ok("/generate", {"text": "a"})["meta_info"]["weight_version"] == unnamed != "7"


def test_a_flush_that_a_replica_fails_is_no_success():
    with running_api(fake_engines("--fault", "fail")) as api:
        response = api.send("/flush_cache")
    reply = json.loads(response.text)
    assert (response.status, reply["success"], reply["error"]["code"]) == (502, False, "flush_failed")
    assert "command-0 was not flushed: it was told to fail" in reply["message"]
