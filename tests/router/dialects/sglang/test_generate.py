import pytest

from logitline_protocol.lines import Params

GENERATE = "/generate"
PROMPT = [504, 3575, 282, 4649]


def stable(result):
    changing = ("id", "e2e_latency", "cached_tokens")
    return result | {
        "meta_info": {key: value for key, value in result["meta_info"].items() if key not in changing}
    }


def test_output_logprobs_are_scaled_and_prompt_logprobs_raw(api, fake):
    sampling = {"max_new_tokens": 1, "temperature": 0.5, "sampling_seed": 4}
    body = {
        "return_logprob": True,
        "logprob_start_len": 1,
        "top_logprobs_num": 3,
        "token_ids_logprob": [9, 8],
    }
    reply = api.ok(GENERATE, {"input_ids": PROMPT, "sampling_params": sampling, "rid": "mine"} | body)
    [token] = fake.generate(PROMPT, 1, Params(seed=4, temperature=0.5))
    before = [fake.scores(PROMPT[:place], PROMPT[place], 3, (9, 8)) for place in (2, 3)]
    after = fake.scores(PROMPT, token, 3, (9, 8), temperature=0.5)

    def row(values, ids):
        return [[value, token, None] for value, token in zip(values, ids, strict=True)]

    assert reply["output_ids"] == [token]
    assert reply["meta_info"]["id"] == "mine"
    assert stable(reply)["meta_info"] == {
        "weight_versions": [{"version": "default", "system_fingerprint": "fa4e0000", "start": 0, "end": 1}],
        "finish_reason": {"type": "length", "length": 1},
        "prompt_tokens": 4,
        "completion_tokens": 1,
        "cache_miss_count": 0,
        "weight_version": "default",
        "system_fingerprint": "fa4e0000",
        "seed": 4,
        "logprobs_mode": "scaled",
        "input_token_logprobs": row([None, *(each.logprob for each in before)], PROMPT[1:]),
        "output_token_logprobs": row([after.logprob], [token]),
        "input_top_logprobs": [None, *(row(each.top_logprobs, each.top_ids) for each in before)],
        "output_top_logprobs": [row(after.top_logprobs, after.top_ids)],
        "input_token_ids_logprobs": [None, *(row(each.named_logprobs, [9, 8]) for each in before)],
        "output_token_ids_logprobs": [row(after.named_logprobs, [9, 8])],
    }


@pytest.mark.parametrize(("start", "count"), [(-1, 0), (None, 0), (0, 4), (3, 1), (4, 0)])
def test_the_start_selects_the_prompt_entries(api, start, count):
    body = {"return_logprob": True, "logprob_start_len": start, "return_text_in_logprobs": True}
    meta = api.ok(GENERATE, {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 0}} | body)[
        "meta_info"
    ]
    entries = meta["input_token_logprobs"]
    assert [text for _, _, text in entries] == ["The", " capital", " of", " France"][4 - count :]
    assert [value is None for value, _, _ in entries] == [place == 0 for place in range(count)]
    assert meta["output_token_logprobs"] == []


def test_a_batch_or_several_samples_give_a_list(api):
    assert (
        api.ok(GENERATE, {"text": "a", "sampling_params": {"ignore_eos": True}})["meta_info"][
            "completion_tokens"
        ]
        == 128
    )
    assert len(api.ok(GENERATE, {"text": ["a"]})) == 1
    assert len(api.ok(GENERATE, {"text": "a", "sampling_params": {"n": 2}})) == 2


def test_each_prompt_of_a_batch_may_have_its_own_options(api):
    batch = {
        "input_ids": [PROMPT, PROMPT[:2], PROMPT],
        "sampling_params": [{"sampling_seed": seed, "max_new_tokens": 3, "n": seed} for seed in (2, 3, 2)],
        "return_logprob": [True, True, False],
        "logprob_start_len": [0, None, -1],
        "top_logprobs_num": [0, 2, 0],
        "token_ids_logprob": [[5], None, None],
        "custom_logit_processor": [None, "budget", None],
    }
    solo = [api.ok(GENERATE, {name: values[index] for name, values in batch.items()}) for index in range(3)]
    assert [*map(stable, api.ok(GENERATE, batch))] == [
        stable(result) for results in solo for result in results
    ]


def test_a_repeated_prompt_without_a_seed_gets_samples_of_its_own_that_replay(api):
    first, second = api.ok(GENERATE, {"text": ["a", "a"]})
    assert first["text"] != second["text"]
    again = api.ok(GENERATE, {"text": "a", "sampling_params": {"sampling_seed": second["meta_info"]["seed"]}})
    assert stable(again) == stable(second)


@pytest.mark.parametrize(("keep", "text"), [(False, " "), (True, " cap")])
def test_a_stop_is_reported_and_trimmed(api, keep, text):
    sampling = {"allowed_token_ids": [3575], "stop": "cap", "no_stop_trim": keep}
    reply = api.ok(GENERATE, {"text": "a", "sampling_params": sampling})
    assert (reply["text"], reply["meta_info"]["finish_reason"]) == (text, {"type": "stop", "matched": "cap"})


def test_chunks_are_cumulative_and_end_in_the_plain_reply(slow_api):
    body = {"text": ["a b", "c"], "sampling_params": {"max_new_tokens": 12, "sampling_seed": 1}}
    body |= {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 1}
    chunks = slow_api.stream(GENERATE, body)
    for index, plain in enumerate(slow_api.ok(GENERATE, body)):
        *earlier, last = [chunk for chunk in chunks if chunk["index"] == index]
        assert stable(last) == stable(plain) | {"index": index}
        assert earlier
        for chunk in earlier:
            meta = chunk["meta_info"]
            assert meta["finish_reason"] is None
            assert plain["text"].startswith(chunk["text"])
            assert [token for _, token, _ in meta["output_token_logprobs"]] == chunk["output_ids"]


def test_a_pickled_processor_is_refused_with_the_way_to_register_it(api):
    body = {"text": "a", "custom_logit_processor": '{"callable": "8004"}'}
    assert "--processor NAME=module:Class" in api.refuses(GENERATE, body, "custom_logit_processor")


def test_without_registered_processors_the_feature_is_off(slow_api):
    body = {"text": "a", "custom_logit_processor": "budget"}
    assert "off" in slow_api.refuses(GENERATE, body, "custom_logit_processor")


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({}, "text"),
        ({"text": "a", "input_ids": [1]}, "text"),
        ({"text": []}, "text"),
        ({"input_ids": [49_200]}, "input_ids"),
        ({"input_ids": [1, [2]]}, "input_ids"),
        ({"text": ["a", "b"], "top_logprobs_num": [1], "return_logprob": True}, "top_logprobs_num"),
        ({"text": "a", "top_logprobs_num": 1}, "top_logprobs_num"),
        ({"text": "a", "top_logprobs_num": 1025, "return_logprob": True}, "top_logprobs_num"),
        ({"text": "a", "token_ids_logprob": [-1], "return_logprob": True}, "token_ids_logprob"),
        ({"text": "a", "logprob_start_len": 2, "return_logprob": True}, "logprob_start_len"),
        ({"text": "a", "sampling_params": {"max_tokens": 1}}, "sampling_params.max_tokens"),
        ({"text": "a", "sampling_params": {"min_new_tokens": 129}}, "min_new_tokens"),
        ({"text": "a", "sampling_params": {"regex": "a", "json_schema": "{}"}}, "regex"),
        ({"text": ["a", "b"], "lora_path": ["x"]}, "lora_path"),
    ],
)
def test_what_cannot_be_served_is_named(api, body, field):
    api.refuses(GENERATE, body, field)


def test_custom_params_that_no_processor_would_read_are_refused(api):
    sampling = {"custom_params": {"thinking_budget": 1}}
    api.refuses(GENERATE, {"text": "a", "sampling_params": sampling}, "custom_params")
    api.refuses("/v1/completions", {"prompt": "a"} | sampling, "custom_params")
