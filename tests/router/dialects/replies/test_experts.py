from array import array
from concurrent.futures import ThreadPoolExecutor

import pytest

from logitline.dialects.replies.deferred import to_builtins
from logitline.dialects.replies.experts import Routing
from tests.support.api import CHAT, COMPLETIONS, HELLO, joined
from tests.support.training import (
    ENDLESS,
    PROMPT,
    TOKENS,
    Oracle,
    from_int32,
    from_npy,
    from_object,
    running,
)

ASKED = {"return_routed_experts": True}
DRAW = {"seed": 1, "max_tokens": 4, "n": 2, "return_token_ids": True}
BODIES = {
    COMPLETIONS: {"prompt": PROMPT, **DRAW},
    CHAT: {"messages": HELLO, **DRAW},
    TOKENS: {"token_ids": PROMPT, "sampling_params": DRAW},
}


def all_ids(reply):
    choices = reply["choices"]
    return [
        (each.get("prompt_token_ids") or reply["prompt_token_ids"]) + each["token_ids"] for each in choices
    ]


def test_generate_gives_them_from_each_prompts_start_also_when_it_is_cached(moe):
    prompt, starts = list(range(100)), [0, 70, -1, 100, 0]
    body = {"input_ids": [prompt] * 5, "sampling_params": {"max_new_tokens": 3}, "lora_path": "a"}
    body |= {"return_routed_experts": [True] * 4 + [False], "routed_experts_start_len": starts}
    moe.ok("/generate", body)
    *replies, unasked = moe.ok("/generate", body)
    assert "routed_experts" not in unasked["meta_info"]
    for start, reply in zip([0, 70, 99, 100], replies, strict=True):
        meta, ids = reply["meta_info"], prompt + reply["output_ids"]
        assert meta["cached_tokens"] > 0
        assert from_int32(meta["routed_experts"]) == Oracle(adapter="a").experts(ids, start)
        assert meta.get("routed_experts_start_len", 0) == start


def test_a_stream_of_generate_has_them_in_its_last_chunk(moe):
    *earlier, last = moe.stream(
        "/generate", {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 20}, **ASKED}
    )
    assert not any("routed_experts" in chunk["meta_info"] for chunk in earlier)
    assert from_int32(last["meta_info"]["routed_experts"]) == Oracle().experts(PROMPT + last["output_ids"])


@pytest.mark.parametrize("path", BODIES)
def test_each_choice_has_vllms_form_and_the_reply_sglangs(moe, path):
    for reply in moe.ok(path, BODIES[path] | ASKED), joined(moe.stream(path, BODIES[path] | ASKED)):
        experts = [Oracle().experts(ids) for ids in all_ids(reply)]
        assert [from_npy(choice["routed_experts"]) for choice in reply["choices"]] == experts
        assert path == TOKENS or from_int32(reply["sglext"]["routed_experts"]) == experts[0]
    assert "routed_experts" not in moe.send(path, BODIES[path]).text


@pytest.mark.parametrize("field", ["routed_experts_prompt_start", "routed_experts_start_len"])
def test_both_names_of_the_start_work(moe, field):
    body = BODIES[COMPLETIONS] | ASKED
    reply = moe.ok(COMPLETIONS, body | {field: 2})
    assert from_npy(reply["choices"][1]["routed_experts"]) == Oracle().experts(all_ids(reply)[1], 2)
    moe.refuses(COMPLETIONS, body | {field: 5}, field)


def test_they_end_where_the_reply_does(moe):
    body = BODIES[COMPLETIONS] | ASKED | {"n": 1, "max_tokens": 30, "logprobs": 0}
    stop = moe.choices(**body)[0]["logprobs"]["tokens"][5]
    for ending in {"stop": stop}, {"max_tokens": 0}:
        reply = moe.ok(COMPLETIONS, body | ending)
        assert len(reply["choices"][0]["token_ids"]) <= 6
        assert from_npy(reply["choices"][0]["routed_experts"]) == Oracle().experts(all_ids(reply)[0])
    with running(
        moe, moe.ok, "/generate", {"input_ids": PROMPT, "sampling_params": ENDLESS, **ASKED}
    ) as pending:
        pass
    aborted = pending.result()
    assert from_int32(aborted["meta_info"]["routed_experts"]) == Oracle().experts(
        PROMPT + aborted["output_ids"]
    )


def test_the_config_gives_them_unasked_wherever_there_are_any(moe, api):
    body = BODIES[COMPLETIONS] | {"routed_experts_prompt_start": 1}
    with moe.configured(routed_experts="prime-rl"), api.configured(routed_experts="prime-rl"):
        reply = moe.ok(COMPLETIONS, body)
        for server, fields in (
            (moe, {"return_routed_experts": False}),
            (moe, {"use_beam_search": True}),
            (api, {}),
        ):
            assert "routed_experts" not in server.choices(**body | fields)[0]
    packed = reply["choices"][0]["routed_experts"]
    assert (from_object(packed), packed["start"]) == (Oracle().experts(all_ids(reply)[0], 1), 1)
    assert "sglext" not in reply


def test_a_dense_model_beams_and_too_many_are_refused(moe, api):
    for path, body in (BODIES | {"/generate": {"text": "a"}}).items():
        assert "mixture of experts" in api.refuses(path, body | ASKED, "return_routed_experts")
    body = BODIES[COMPLETIONS] | ASKED
    assert "beam" in moe.refuses(COMPLETIONS, body | {"use_beam_search": True}, "return_routed_experts")
    with moe.configured(limits={"max_expert_ids": 95}):
        assert "max_expert_ids" in moe.refuses(COMPLETIONS, body, "return_routed_experts")


@pytest.mark.parametrize(("largest", "dtype"), [(255, "uint8"), (256, "uint16")])
def test_a_long_run_of_ids_is_packed_as_narrowly_as_they_allow(largest, dtype):
    ids = [at % 200 for at in range(6 * 4001 - 1)] + [largest]
    routing = Routing(array("i", ids), (4001, 3, 2), 0)
    words, file, packed = to_builtins([routing.as_int32(), routing.as_npy(), routing.as_object()])
    assert from_int32(words) == from_npy(file) == from_object(packed)
    assert [each for row in from_npy(file) for layer in row for each in layer] == ids
    assert packed["dtype"] == dtype


def test_a_reply_that_is_written_in_parts_has_them_all(moe):
    prompt = list(range(2000))
    reply = moe.ok(COMPLETIONS, BODIES[COMPLETIONS] | ASKED | {"prompt": prompt, "n": 6})
    found = [from_npy(choice["routed_experts"]) for choice in reply["choices"]]
    assert from_int32(reply["sglext"]["routed_experts"]) == found[0]
    for rows, ids in zip(found, all_ids(reply), strict=True):
        assert (rows[:1990], rows[1990:]) == (found[0][:1990], Oracle().experts(ids, 1990))


def test_a_request_that_is_aborted_before_it_ran_has_none(moe):
    moe.ok("/pause_generation", {})
    with ThreadPoolExecutor(1) as pool:
        try:
            pending = pool.submit(moe.ok, "/generate", {"input_ids": PROMPT, "lora_path": "a", **ASKED})
            moe.wait_for_requests(1)
            moe.ok("/abort_requests", {})
        finally:
            moe.ok("/resume", {})
    meta = pending.result()["meta_info"]
    assert (meta["finish_reason"]["type"], "routed_experts" in meta) == ("abort", False)
