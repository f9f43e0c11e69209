"""The modes of a pause, and updates in the middle of a reply."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from logitline.api.weights import TRANSFER_PATHS
from tests.support.api import CHAT, COMPLETIONS, HELLO, joined
from tests.support.server import wait_for
from tests.support.training import ENDLESS, PROMPT, TOKENS, Oracle, let_tokens_come, output_logprobs, running

GENERATE = {"input_ids": PROMPT, "sampling_params": ENDLESS, "return_logprob": True}
LONG = {"max_tokens": 4000, "ignore_eos": True, "return_token_ids": True, "seed": 1}
UPDATE = "/update_weights_from_disk"


def update(api, folder, version, **options):
    (folder / version).mkdir()
    api.ok(UPDATE, {"model_path": str(folder / version), "weight_version": version, **options})


@pytest.mark.parametrize(
    ("path", "body", "default", "effect"),
    [
        ("/pause_generation", {}, None, "runs"),
        ("/pause_generation", {}, "abort", "aborted"),
        ("/pause_generation", {"mode": "hold"}, "abort", "runs"),
        ("/pause_generation", {"mode": "abort", "control_id": "c"}, None, "aborted"),
        ("/pause_generation", {"mode": "retract"}, None, "kept"),
        ("/pause_generation", {"mode": "in_place"}, None, "kept"),
        ("/pause", None, None, "aborted"),
        ("/pause", None, "keep", "kept"),
        ("/pause", {"mode": "keep"}, None, "kept"),
        ("/pause?mode=keep&clear_cache=False", None, "abort", "kept"),
    ],
)
def test_a_pause_does_what_its_mode_or_the_config_says(moe, path, body, default, effect):
    with moe.configured(pause_mode=default), running(moe, moe.ok, "/generate", GENERATE) as pending:
        moe.ok(path, body, method="POST")
        assert moe.ok("/is_paused") == {"is_paused": True}
        [load] = moe.ok("/v1/loads")["loads"]
        counts = load["num_running_reqs"], load["num_waiting_reqs"]
        assert counts == {"runs": (1, 0), "kept": (0, 1), "aborted": (0, 0)}[effect]
        moe.ok("/resume", method="POST")
        assert moe.ok("/is_paused") == {"is_paused": False}
        let_tokens_come(moe)
    reply = pending.result()
    assert output_logprobs(reply) == Oracle().logprobs(PROMPT + reply["output_ids"], 4)
    assert len(reply["meta_info"]["weight_versions"]) == 1


def test_a_pause_that_waits_answers_once_the_requests_have_ended(moe):
    with ThreadPoolExecutor(1) as pool, running(moe, moe.ok, "/generate", GENERATE | {"rid": "r"}) as pending:
        paused = pool.submit(moe.ok, "/pause?mode=wait", method="POST")
        wait_for(lambda: moe.ok("/is_paused")["is_paused"])
        moe.ok("/abort_requests", {"request_ids": ["other"]})
        assert not (paused.done() or pending.done())
        moe.ok("/abort_requests", {"request_ids": ["other", "r"]})
        assert paused.result()["status"] == "paused"


@pytest.mark.parametrize(
    ("path", "flushes"),
    [
        ("/reset_prefix_cache?reset_external=true", True),
        ("/pause", True),
        ("/pause?clear_cache=false", False),
    ],
)
def test_vllms_routes_empty_the_cache(moe, path, flushes):
    body = {"input_ids": [11] * 100, "sampling_params": {"max_new_tokens": 1}}
    moe.ok("/generate", body)
    assert moe.ok(path, method="POST")["success"]
    moe.ok("/resume", {})
    assert (moe.ok("/generate", body)["meta_info"]["cached_tokens"] == 0) == flushes


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/pause?mode=freeze", {}, "mode"),
        ("/pause?clear_cache=perhaps", {}, "clear_cache"),
        ("/pause?mod=keep", {}, "mod"),
        ("/pause_generation", {"mode": "freeze"}, "mode"),
        (UPDATE, {"model_path": "x", "keep_requests": True, "abort_all_requests": True}, "keep_requests"),
        (UPDATE, {"model_path": "x", "load_format": "pt"}, "load_format"),
        ("/update_weights", {"weight_dir": "/absent"}, "weight_dir"),
    ],
)
def test_a_refusal_names_its_field_and_changes_nothing(moe, path, body, field):
    assert moe.error(path, body)["param"] == field
    assert (moe.ok("/is_paused")["is_paused"], moe.ok("/weight_info")["weight_version"]) == (False, "default")


def test_a_transfer_is_pointed_to_the_disk(moe):
    calls = [(path, {"port": 1}) for path in TRANSFER_PATHS]
    for path, body in [
        *calls,
        ("/update_weights", {"update_info": {}}),
        ("/update_weights", {"weight_dir": None}),
    ]:
        error = moe.error(path, body)
        assert (error["code"], UPDATE in error["message"]) == ("transfer_unsupported", True)


def test_the_world_is_the_replicas(moe):
    assert moe.ok("/get_world_size") == moe.ok("/get_world_size?include_dp=false") == {"world_size": 1}


def _streamed_chat(api, path, body):
    return joined(api.stream(path, body))


def _last_event(api, path, body):
    frames = api.send(path, body | {"stream": True}).text.split("\n\n")
    events = [json.loads(frame.partition("data: ")[2]) for frame in frames if frame]
    return events[-1]["response"] if path == "/v1/responses" else events[-2]["delta"]


def _spans_and_ids(reply):
    if "meta_info" in reply:
        return reply["meta_info"]["weight_versions"], reply["output_ids"]
    holder = reply["choices"][0] if "choices" in reply else reply
    return holder["weight_versions"], holder["token_ids"]


def test_every_dialect_says_which_weights_made_each_token(trained, tmp_path):
    responses = {"input": "a", **LONG, "max_tokens": None, "max_output_tokens": 4000}
    bodies = {
        COMPLETIONS: {"prompt": PROMPT, **LONG},
        CHAT: {"messages": HELLO, **LONG},
        TOKENS: {"token_ids": PROMPT, "sampling_params": LONG},
        "/v1/messages": {"messages": HELLO, **LONG},
        "/v1/responses": responses,
        "/generate": GENERATE,
    }
    streams = dict.fromkeys(bodies, partial(_streamed_chat, trained))
    streams |= dict.fromkeys(("/v1/messages", "/v1/responses"), partial(_last_event, trained))
    streams["/generate"] = lambda path, body: trained.stream(path, body)[-1]
    update(trained, tmp_path, "1")
    with ThreadPoolExecutor(12) as pool:
        pending = [
            pool.submit(call, path, bodies[path]) for path in bodies for call in (streams[path], trained.ok)
        ]
        try:
            wait_for(lambda: trained.in_flight() == 12)
            for version in "23":
                let_tokens_come(trained)
                update(trained, tmp_path, version, keep_requests=True)
            let_tokens_come(trained)
        finally:
            trained.ok("/abort_requests", {})
    for future in pending:
        spans, ids = _spans_and_ids(future.result())
        assert [span["version"] for span in spans] == ["1", "2", "3"]
        assert len({span["system_fingerprint"] for span in spans}) == 3
        assert [span["start"] for span in spans] + [len(ids)] == [0] + [span["end"] for span in spans]
    reply = pending[-1].result()
    assert reply["meta_info"]["weight_version"] == "1"
    spans, ids = _spans_and_ids(reply)
    for span in spans:
        start, end = span["start"], span["end"]
        rescored = Oracle(tmp_path / span["version"]).logprobs(PROMPT + ids, 4 + start, 4 + end)
        assert output_logprobs(reply)[start:end] == rescored


@pytest.mark.parametrize("path", [CHAT, "/v1/messages"])
def test_under_one_version_the_spans_come_when_they_are_asked_for(moe, path):
    body = {"messages": HELLO, **LONG, "max_tokens": 3, "model": "a"}
    assert "weight_versions" not in moe.send(path, body).text
    reply = moe.ok(path, body | {"return_weight_versions": True})
    span = {"version": "default", "system_fingerprint": reply["system_fingerprint"], "start": 0, "end": 3}
    assert _spans_and_ids(reply)[0] == [span]
