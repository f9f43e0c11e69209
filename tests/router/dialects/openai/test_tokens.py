"""POST /inference/v1/generate."""

import pytest

from tests.support.api import COMPLETIONS, joined
from tests.support.training import PROMPT, TOKENS, Oracle

DRAW = {"seed": 1, "max_tokens": 5, "temperature": 0.7, "top_k": 40, "n": 2}


def generate(api, top=None, **sampling):
    return api.ok(TOKENS, {"token_ids": PROMPT, "sampling_params": DRAW | sampling} | (top or {}))


def test_it_gives_the_tokens_and_logprobs_of_a_completion(moe):
    reply = generate(moe, {"output_mode": "text", "request_id": "r"}, logprobs=2, prompt_logprobs=1)
    completions = moe.choices(prompt=PROMPT, logprobs=2, prompt_logprobs=1, return_token_ids=True, **DRAW)
    assert (reply["request_id"], reply["usage"]["completion_tokens"]) == ("generate-tokens-r", 10)
    assert reply["prompt_logprobs"] == completions[0]["prompt_logprobs"]
    for choice, completion in zip(reply["choices"], completions, strict=True):
        for key in "index", "token_ids", "text", "finish_reason":
            assert choice[key] == completion[key]
        content, logprobs = choice["logprobs"]["content"], completion["logprobs"]
        assert [entry["rank"] for entry in content] == logprobs["ranks"]
        tops = [{each["token"]: each["logprob"] for each in entry["top_logprobs"]} for entry in content]
        assert tops == logprobs["top_logprobs"]


def test_an_entry_names_its_token_in_both_ways_and_heads_its_alternatives(moe):
    choice = generate(moe, logprobs=1)["choices"][0]
    ids, content = choice["token_ids"], choice["logprobs"]["content"]
    assert "text" not in choice
    assert [(entry["token"], entry["token_id"]) for entry in content] == [(f"token_id:{i}", i) for i in ids]
    assert [entry["logprob"] for entry in content] == Oracle().logprobs(PROMPT + ids, 4)
    for entry in content:
        top = entry.pop("top_logprobs")
        assert (top[0], top[-1]["rank"]) == (entry, 1)


def test_a_stream_adds_up_to_the_plain_reply(moe):
    body = {"token_ids": PROMPT, "sampling_params": DRAW | {"logprobs": 1}, "return_token_ids": True}
    body |= {"request_id": "r", "return_routed_experts": True}
    plain, streamed = (
        moe.ok(TOKENS, body),
        joined(moe.stream(TOKENS, body | {"stream_options": {"include_usage": True}})),
    )
    assert plain["prompt_token_ids"] == PROMPT
    assert streamed | {"created": 0} == plain | {"created": 0}


def test_without_a_length_the_reply_may_fill_the_context(api):
    reply = api.ok(TOKENS, {"token_ids": [9] * 480, "sampling_params": {"ignore_eos": True}})
    assert len(reply["choices"][0]["token_ids"]) == 32


def test_a_long_prompt_and_a_long_reply_are_whole(moe):
    body = {"token_ids": [9] * 20_000, "sampling_params": {"truncate_prompt_tokens": 3000, "max_tokens": 40}}
    body["sampling_params"] |= {"logprobs": 100, "prompt_logprobs": 1, "ignore_eos": True}
    reply = moe.ok(TOKENS, body)
    assert (len(reply["prompt_logprobs"]), len(reply["choices"][0]["logprobs"]["content"])) == (3000, 40)


def test_idle_fields_of_vllm_pass(moe):
    idle = {"output_kind": 2, "detokenize": False, "extra_args": {}, "routed_experts_prompt_start": 3}
    assert generate(moe, {"features": None, "priority": 0}, **idle)["choices"] == generate(moe)["choices"]


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"token_ids": []}, "token_ids"),
        ({"token_ids": [10**6]}, "token_ids"),
        ({"features": {"mm_hashes": {"image": ["x"]}}}, "features"),
        ({"output_mode": "derender"}, "output_mode"),
        ({"sampling_params": {"stream": True}}, "sampling_params.stream"),
        ({"sampling_params": {"min_tokens": 3, "max_tokens": 2}}, "min_tokens"),
        ({"sampling_params": {"cache_salt": "a"}, "cache_salt": "b"}, "cache_salt"),
    ],
)
def test_a_refusal_names_its_field(moe, body, field):
    moe.refuses(TOKENS, {"token_ids": PROMPT} | body, field)


def test_a_header_names_a_request_that_has_no_name(moe):
    def name(header, **fields):
        body = {"prompt": "a", "max_tokens": 1, **fields}
        return moe.ok(COMPLETIONS, body, headers={"X-Request-Id": header})["id"]

    assert [name("h"), name("h", request_id="b"), name("h", rid="r")] == ["cmpl-h", "cmpl-b", "r"]
    assert len(name("\xff")) == len(name("x" * 600)) == len(name(""))
