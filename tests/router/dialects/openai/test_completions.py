import base64
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from logitline_protocol.lines import Params
from tests.support.api import COMPLETIONS, comparable, joined

PROMPT = [504, 3575, 282]
END = 2


def test_a_reply_holds_what_the_engine_computed(api, fake):
    reply = api.ok(
        COMPLETIONS, {"prompt": PROMPT, "max_tokens": 5, "seed": 3, "logprobs": 2, "return_token_ids": True}
    )
    [choice] = reply["choices"]
    ids = fake.generate(PROMPT, 5, Params(seed=3))
    scores = [fake.scores(PROMPT + ids[:place], token, 2) for place, token in enumerate(ids)]
    logprobs = choice["logprobs"]
    assert (choice["token_ids"], choice["prompt_token_ids"]) == (ids, PROMPT)
    assert logprobs["token_logprobs"] == [each.logprob for each in scores]
    assert logprobs["ranks"] == [each.rank for each in scores]
    assert [row[:2] for row in logprobs["top_token_ids"]] == [each.top_ids for each in scores]
    assert [[*row.values()][:2] for row in logprobs["top_logprobs"]] == [each.top_logprobs for each in scores]
    assert choice["text"] == "".join(logprobs["tokens"]) == api.ok("/detokenize", {"tokens": ids})["prompt"]
    assert (choice["finish_reason"], choice["matched_stop"]) == ("length", None)
    assert (reply["seed"], reply["logprobs_mode"], reply["weight_version"]) == (3, "raw", "default")
    assert [reply["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion", "total")] == [3, 5, 8]


@pytest.mark.parametrize(
    ("field", "value", "params"),
    [
        ("temperature", 0.5, {"temperature": 0.5}),
        ("top_k", 3, {"top_k": 3}),
        ("top_k", -1, {}),
        ("top_p", 0.5, {"top_p": 0.5}),
        ("top_p", 0, {"top_k": 1}),
        ("min_p", 0.1, {"min_p": 0.1}),
        ("repetition_penalty", 1.2, {"repetition_penalty": 1.2}),
        ("frequency_penalty", 0.3, {"frequency_penalty": 0.3}),
        ("presence_penalty", 0.3, {"presence_penalty": 0.3}),
        ("min_tokens", 2, {"min_tokens": 2}),
        ("logit_bias", {"9": -100, "7": 2}, {"bias": ((7, 2), (9, -100))}),
        ("allowed_token_ids", [70, 71, 72], {"allowed": (70, 71, 72)}),
        ("custom_logit_processor", "budget", {"processor": "budget", "processor_params": "{}"}),
        ("custom_logit_processor", "ThinkingBudget", {"processor": "budget", "processor_params": "{}"}),
        ("response_format", {"type": "text"}, {}),
        ("response_format", {"type": "regex", "regex": "a+"}, {"grammar_kind": "regex", "grammar": "a+"}),
        ("structured_outputs", {"choice": ["a", "b"]}, {"grammar_kind": "choice", "grammar": '["a","b"]'}),
        (
            "response_format",
            {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": None}}},
            {"grammar_kind": "json_schema", "grammar": '{"const":null}'},
        ),
    ],
)
def test_each_sampling_field_reaches_the_engine(api, fake, field, value, params):
    [choice] = api.choices(prompt=PROMPT, seed=1, return_token_ids=True, **{field: value})
    assert choice["token_ids"] == fake.generate(PROMPT, 16, Params(seed=1, **params))


def test_logprobs_are_null_unless_asked_for(api):
    assert api.choices(prompt="a")[0]["logprobs"] is None


def test_logprobs_0_gives_the_chosen_token_only(api):
    logprobs = api.choices(prompt="a", logprobs=0)[0]["logprobs"]
    pairs = zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)
    assert logprobs["top_logprobs"] == [{token: value} for token, value in pairs]


def test_echo_gives_every_prompt_of_a_batch_its_entries(api):
    choices = api.choices(prompt=[PROMPT, [504, 2644]], echo=True, logprobs=1, max_tokens=1)
    for choice, count in zip(choices, (4, 3), strict=True):
        assert [len(array) for array in choice["logprobs"].values()] == [count] * 4
        for name in ("token_logprobs", "top_logprobs"):
            assert [entry is None for entry in choice["logprobs"][name]] == [True] + [False] * (count - 1)


@pytest.mark.parametrize("prompt", ["x", "Zoë  said:\n\n  <|im_end|>12 é!"])
@pytest.mark.parametrize("as_ids", [False, True])
def test_echoed_offsets_point_at_their_tokens(api, prompt, as_ids):
    [choice] = api.choices(prompt=api.ids(prompt) if as_ids else prompt, echo=True, logprobs=0, seed=1)
    assert choice["text"].startswith(prompt)
    logprobs = choice["logprobs"]
    for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
        assert choice["text"].startswith("\ufffd" if token.startswith("bytes:") else token, offset)


def test_echo_returns_a_text_that_does_not_survive_tokenizing(api):
    prompt = "a\x04b"
    assert api.ok("/detokenize", {"tokens": api.ids(prompt)})["prompt"] != prompt
    assert api.choices(prompt=prompt, echo=True, max_tokens=0, logprobs=0)[0]["text"] == prompt


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_a_prompt_as_long_as_the_context_is_scored(api, max_tokens):
    [choice] = api.choices(prompt=[7] * 512, echo=True, logprobs=0, max_tokens=max_tokens)
    assert len(choice["logprobs"]["token_logprobs"]) == 512 + max_tokens


@pytest.mark.parametrize(("length", "max_tokens", "total"), [(513, 0, 513), (500, 13, 513)])
def test_an_overflow_states_both_lengths(api, length, max_tokens, total):
    error = api.error(COMPLETIONS, {"prompt": [7] * length, "max_tokens": max_tokens})
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith("This model's maximum context length is 512")
    assert str(total) in error["message"]


def test_choices_are_prompt_major_and_equal_their_solo_replies(api):
    options = {"n": 2, "seed": 5, "logprobs": 1}
    batch = api.choices(prompt=["one", "two", "three"], **options)
    solo = [choice for prompt in ("one", "two", "three") for choice in api.choices(prompt=prompt, **options)]
    assert batch == [choice | {"index": index} for index, choice in enumerate(solo)]


def test_neighbouring_seeds_share_no_samples(api):
    assert len({choice["text"] for seed in (0, 1) for choice in api.choices(prompt="a", n=4, seed=seed)}) == 8


def test_the_reported_seed_replays(api):
    first, second = (api.ok(COMPLETIONS, {"prompt": "a"}) for _ in range(2))
    assert first["seed"] != second["seed"]
    assert 0 <= first["seed"] < 2**53
    assert api.choices(prompt="a", seed=first["seed"]) == first["choices"]


def test_requests_in_one_batch_equal_their_solo_replies(api):
    options = [{}, {"logprobs": 5}, {"logprob_token_ids": [3, 4]}, {"echo": True, "logprobs": 1}]
    bodies = [{"prompt": PROMPT, "seed": 1, "max_tokens": 40} | each for each in options]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda body: api.choices(**body), bodies))
    assert together == [api.choices(**body) for body in bodies]


def test_an_end_of_sequence_token_has_an_entry_but_no_text(api):
    [choice] = api.choices(prompt="a", allowed_token_ids=[END], logprobs=0, return_token_ids=True)
    assert (choice["text"], choice["token_ids"], choice["logprobs"]["tokens"]) == ("", [END], ["<|im_end|>"])
    assert (choice["finish_reason"], choice["matched_stop"]) == ("stop", END)


@pytest.mark.parametrize(("skip", "text"), [(True, ""), (False, "<|im_end|>" * 2)])
def test_ignore_eos_runs_on(api, skip, text):
    [choice] = api.choices(
        prompt="a", allowed_token_ids=[END], ignore_eos=True, max_tokens=2, skip_special_tokens=skip
    )
    assert (choice["text"], choice["finish_reason"]) == (text, "length")


@pytest.mark.parametrize(("keep", "text"), [(False, ""), (True, " capital")])
def test_a_stop_token_is_in_the_text_only_on_request(api, keep, text):
    [choice] = api.choices(
        prompt="a", allowed_token_ids=[3575], stop_token_ids=[3575], include_stop_str_in_output=keep
    )
    assert (choice["text"], choice["matched_stop"]) == (text, 3575)


@pytest.mark.parametrize(
    ("options", "text", "count"),
    [
        ({}, " capit", 2),
        ({"include_stop_str_in_output": True}, " capital ca", 2),
        ({"min_tokens": 2}, " capital capit", 3),
    ],
)
def test_a_stop_string_ends_the_reply_at_the_token_that_completes_it(api, options, text, count):
    body = {"prompt": "a", "allowed_token_ids": [3575], "stop": ["al ca"], "logprobs": 0} | options
    reply = api.ok(COMPLETIONS, body)
    [choice] = reply["choices"]
    assert (choice["text"], choice["finish_reason"], choice["matched_stop"]) == (text, "stop", "al ca")
    assert reply["usage"]["completion_tokens"] == len(choice["logprobs"]["tokens"]) == count
    api.wait_until_idle()


def test_parts_of_a_character_and_ids_without_a_token_have_distinct_keys(api):
    parts = api.ids("🦊")
    [choice] = api.choices(prompt="a", max_tokens=1, logprob_token_ids=[*parts, 49_198, 49_199])
    keys = list(choice["logprobs"]["top_logprobs"][0])
    assert "".join(key.removeprefix("bytes:") for key in keys[: len(parts)]) == r"\xf0\x9f\xa6\x8a"
    assert keys[len(parts) :][:2] == ["token_id:49198", "token_id:49199"]


def test_an_end_id_that_the_model_lacks_is_left_out(api, monkeypatch):
    monkeypatch.setattr(api.service.tokenizer, "end_ids", (50_256, END))
    assert api.choices(prompt="a", allowed_token_ids=[END])[0]["matched_stop"] == END


def test_a_token_that_the_tokenizer_lacks_has_no_text(api):
    [choice] = api.choices(prompt=[49_199], allowed_token_ids=[49_199], max_tokens=1, echo=True, logprobs=0)
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("", ["token_id:49199"] * 2)


def test_tokens_read_as_ids_on_request(api):
    [choice] = api.choices(
        prompt=PROMPT, echo=True, max_tokens=0, logprobs=0, return_tokens_as_token_ids=True
    )
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in PROMPT]


def test_a_masked_token_is_minus_9999_by_id_and_left_out_of_the_top(api):
    body = {
        "allowed_token_ids": [70, 71],
        "logprobs": 5,
        "logprob_token_ids": [72],
        "return_tokens_as_token_ids": True,
    }
    [choice] = api.choices(prompt="a", max_tokens=1, logprobs_mode="processed_logprobs", **body)
    [row] = choice["logprobs"]["top_logprobs"]
    assert row.pop("token_id:72") == -9999.0
    assert set(row) == {"token_id:70", "token_id:71"}


@pytest.mark.parametrize(
    ("named", "configured", "output", "prompt"),
    [
        (None, None, 1, 1),
        ("scaled", None, 0.5, 0.5),
        (None, "scaled", 0.5, 1),
        ("raw_logprobs", "scaled", 1, 1),
    ],
)
def test_the_mode_comes_from_the_request_then_the_config(api, fake, named, configured, output, prompt):
    body = {"echo": True, "logprobs": 0, "max_tokens": 1, "temperature": 0.5, "return_token_ids": True}
    with api.configured(logprobs_mode=configured):
        [choice] = api.choices(prompt=PROMPT[:2], logprobs_mode=named, **body)
    assert choice["logprobs"]["token_logprobs"][1:] == [
        fake.scores(PROMPT[:1], PROMPT[1], temperature=prompt).logprob,
        fake.scores(PROMPT[:2], choice["token_ids"][0], temperature=output).logprob,
    ]


def test_prompt_logprobs_put_the_actual_token_first(api, fake):
    [choice] = api.choices(prompt=PROMPT, max_tokens=0, prompt_logprobs=2, echo=True, logprobs=4)
    first, _, last = choice["prompt_logprobs"]
    scores = fake.scores(PROMPT[:2], PROMPT[2], 2)
    assert first is None
    assert list(last) == [str(token) for token in (PROMPT[2], *scores.top_ids)]
    assert last[str(PROMPT[2])] == {"logprob": scores.logprob, "rank": scores.rank, "decoded_token": " of"}
    assert [entry["rank"] for entry in last.values()][1:] == [1, 2]
    assert len(choice["logprobs"]["top_logprobs"][2]) == 5


def test_packed_prompt_logprobs_hold_the_same_bits(api, fake):
    prompt = list(range(100, 220))
    body = {
        "prompt_logprobs": 100,
        "prompt_logprobs_format": "base64",
        "logprobs_mode": "scaled",
        "temperature": 2,
    }
    packed = api.choices(prompt=prompt, max_tokens=0, **body)[0]["prompt_logprobs"]
    scores = [fake.scores(prompt[:place], prompt[place], 100, temperature=2) for place in range(1, 120)]

    def array(name, kind):
        return np.frombuffer(base64.b64decode(packed[name]), kind).reshape(packed["rows"], -1).tolist()

    assert (packed["rows"], packed["k"]) == (119, 100)
    assert array("logprobs", "<f4") == [[each.logprob] for each in scores]
    assert array("ranks", "<i4") == [[each.rank] for each in scores]
    assert array("top_ids", "<i4") == [each.top_ids for each in scores]
    assert array("top_logprobs", "<f4") == [each.top_logprobs for each in scores]


def test_beams_come_best_first_with_their_scores(api):
    body = {"prompt": ["a b", "c"], "use_beam_search": True, "n": 3, "length_penalty": 2, "max_tokens": 4}
    body |= {"logprobs": 2, "prompt_logprobs": 0, "seed": 0, "stream_options": {"include_usage": True}}
    reply = api.ok(COMPLETIONS, body)
    choices = reply["choices"]
    assert [choice["index"] for choice in choices] == list(range(6))
    assert choices[0]["beam_score"] > choices[1]["beam_score"] > choices[2]["beam_score"]
    assert choices[0]["prompt_logprobs"] == choices[2]["prompt_logprobs"] != [None, None]
    for choice in choices:
        total = sum(choice["logprobs"]["token_logprobs"])
        assert math.isclose(choice["cumulative_logprob"], total, rel_tol=1e-6)
        assert math.isclose(choice["beam_score"], total / 16, rel_tol=1e-6)
    assert comparable(joined(api.stream(COMPLETIONS, body))) == comparable(reply)


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_p": 0.9},
        {"min_p": 0.1},
        {"repetition_penalty": 1.1},
        {"frequency_penalty": 1},
        {"presence_penalty": 1},
        {"logit_bias": {"5": 1}},
        {"allowed_token_ids": [5]},
        {"custom_logit_processor": "budget"},
        {"response_format": {"type": "json_object"}},
        {"logprobs_mode": "scaled"},
        {"max_tokens": 0},
    ],
)
def test_what_beams_cannot_serve_is_refused(api, option):
    assert "use_beam_search" in api.refuses(
        COMPLETIONS, {"prompt": "a", "use_beam_search": True} | option, *option
    )


def test_a_repeated_prompt_without_a_seed_is_drawn_anew_and_can_be_replayed(api):
    body = {"max_tokens": 12, "n": 2, "return_token_ids": True}
    reply = api.ok(COMPLETIONS, body | {"prompt": ["a", "b", "a", "a"]})
    choices = reply["choices"]
    assert len({tuple(choice["token_ids"]) for choice in choices}) == 8
    assert [choice["seed"] == reply["seed"] for choice in choices[::2]] == [True, True, False, False]
    again = api.choices(prompt="a", seed=choices[-1]["seed"], **body)
    assert [choice["token_ids"] for choice in again] == [choice["token_ids"] for choice in choices[-2:]]


@pytest.mark.parametrize(
    ("stop", "allowed", "ending"),
    [("<|im_start|>", [1], [1]), ("a<|im_start|>b", [1, 81, 82], [81, 1, 82])],
)
def test_a_stop_string_may_name_a_special_token_that_the_text_leaves_out(api, stop, allowed, ending):
    body = {
        "prompt": "a",
        "seed": 1,
        "max_tokens": 400,
        "allowed_token_ids": allowed,
        "return_token_ids": True,
    }
    [free], [stopped] = api.choices(**body), api.choices(stop=stop, **body)
    ids = stopped["token_ids"]
    assert (stopped["matched_stop"], ids[-len(ending) :], ids) == (
        stop,
        ending,
        free["token_ids"][: len(ids)],
    )
    assert stopped["text"] == free["text"][: sum(token != 1 for token in ids[: -len(ending)])]
    assert api.choices(stop="im_start", **body)[0]["finish_reason"] == "length"


def test_a_stop_that_names_a_special_token_hides_no_other_stop(api):
    body = {"prompt": "a", "max_tokens": 99, "allowed_token_ids": [1, 81, 82], "return_token_ids": True}
    replies = [api.choices(stop="ab", seed=seed, **body)[0] for seed in range(12)]
    assert any(reply["token_ids"][-2:] == [1, 82] for reply in replies)
    assert [api.choices(stop=["ab", "<|im_start|>x"], seed=seed, **body)[0] for seed in range(12)] == replies


def test_a_raw_prompt_cannot_be_sanitized(api):
    api.refuses("/tokenize", {"prompt": "a", "sanitize_control_tokens": True}, "sanitize_control_tokens")
