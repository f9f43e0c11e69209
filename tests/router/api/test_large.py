"""What a request costs follows its size."""

import base64
import json
import random
from array import array

import msgspec
import pytest

from logitline.core.stems import Stems
from logitline.dialects.bodies.decoding import decode
from logitline.dialects.bodies.scanning import count_numbers
from logitline.dialects.openai.completions import CompletionBody
from logitline.dialects.replies import deferred
from logitline.limits import Limits
from logitline_protocol import links
from tests.support.api import CHAT, COMPLETIONS, HELLO, comparable, joined, running_api
from tests.support.server import fake_engines, wait_for

BIAS = {str(token): token / 100 for token in range(3000)}
LONG = list(range(1000, 1450))
TEXT = "The ferry leaves the north pier at seven. " * 40
CHOICE = {"type": "choice", "choices": [{"value": f"option {n}"} for n in range(8)]}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": LONG, "n": 64, "max_tokens": 1}),
        (COMPLETIONS, {"prompt": [[5]] * 8, "n": 8, "max_tokens": 1, "logit_bias": BIAS}),
        (COMPLETIONS, {"prompt": [[5]] * 64, "allowed_token_ids": list(range(5000)), "max_tokens": 1}),
        (COMPLETIONS, {"prompt": [5], "n": 64, "stop_token_ids": list(range(5000)), "max_tokens": 1}),
        (COMPLETIONS, {"prompt": [5], "n": 64, "structured_outputs": {"regex": "a" * 9000}, "max_tokens": 1}),
        (
            "/generate",
            {"input_ids": [[5]] * 64, "sampling_params": {"max_new_tokens": 1, "logit_bias": BIAS}},
        ),
        ("/v1/score", {"query": LONG, "items": [[5]] * 16, "label_token_ids": [[5, 6]] * 4}),
        ("/v1/score", {"query": LONG, "items": [[5]] * 64, "label_token_ids": [5], "item_first": True}),
        ("/v1/score", {"query": TEXT, "items": [" a"] * 64, "label_token_ids": [5]}),
        (
            "/v1/decisions",
            {"input": TEXT, "questions": [CHOICE | {"instructions": str(n)} for n in range(8)]},
        ),
    ],
)
def test_what_sixty_four_sequences_share_is_sent_once(api, monkeypatch, path, body):
    sent = []
    monkeypatch.setattr(
        links, "join_lines", lambda lines: sent.extend(lines) or "\n".join([*lines, ""]).encode()
    )
    api.ok(path, body)
    assert sum(line.startswith("BGEN") for line in sent) == 64
    assert sum(map(len, sent)) < 4 * len(json.dumps(body)) + 64 * 150


def test_a_prompt_is_scored_once_for_all_its_choices(slow_api, monkeypatch):
    received, decode_reply = [], links.decode_reply
    monkeypatch.setattr(links, "decode_reply", lambda line: received.append(line) or decode_reply(line))
    body = {"prompt": LONG[:50], "n": 3, "max_tokens": 2, "prompt_logprobs": 2, "seed": 1}
    reply = slow_api.ok(COMPLETIONS, body)
    assert sum(line.startswith("PLP") for line in received) == 49
    assert all(choice["prompt_logprobs"][-1] for choice in reply["choices"])
    chunks = slow_api.stream(COMPLETIONS, body | {"stream_options": {"include_usage": True}})
    assert comparable(joined(chunks)) == comparable(reply)


@pytest.mark.parametrize("part", [1, 7, 100])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": ["é 🦊 a", [5, 6, 7]], "echo": True, "logprobs": 3, "prompt_logprobs": 2}),
        (COMPLETIONS, {"prompt": LONG[:9], "prompt_logprobs": 2, "prompt_logprobs_format": "base64"}),
        (CHAT, {"messages": HELLO, "max_tokens": 9, "logprobs": True, "top_logprobs": 2}),
    ],
)
def test_the_size_of_a_replys_parts_changes_no_byte(api, monkeypatch, part, path, body):
    body = body | {"seed": 1, "n": 2, "return_token_ids": True, "logprob_token_ids": [4]}
    whole = comparable(api.ok(path, body))
    monkeypatch.setattr(deferred, "PART", part)
    assert json.dumps(comparable(api.ok(path, body))) == json.dumps(whole)


def test_deferred_values_are_written_as_the_whole_ones_would_be(monkeypatch):
    monkeypatch.setattr(deferred, "PART", 4)

    def reply():
        inner = lambda some: [deferred.listed(n, 1, list) for n in some]  # noqa: E731
        return {"a": deferred.listed(9, 2, inner), "b": "\0", "c": deferred.binary(11, 1, bytes)}

    expected = {"a": [list(range(n)) for n in range(9)], "b": "\0"}
    expected["c"] = base64.b64encode(bytes(range(11))).decode()
    assert b"".join(deferred.json_parts(reply())) == msgspec.json.encode(expected)
    assert deferred.to_builtins(reply()) == expected


def test_many_ids_are_read_into_arrays_and_give_the_same_reply(api):
    prompts = [random.Random(seed).choices(range(49_000), k=400) for seed in range(50)]
    body = {"prompt": prompts, "max_tokens": 1, "seed": 1, "return_token_ids": True}
    assert decode(json.dumps(body, indent=1).encode(), CompletionBody, Limits()).prompt == [
        array("i", prompt) for prompt in prompts
    ]
    assert api.choices(**body)[-1] | {"index": 0} == api.choices(**body | {"prompt": prompts[-1]})[0]
    for stranger in -1, 49_200, 2**31, 10**30:
        api.refuses(COMPLETIONS, body | {"prompt": [*prompts, [stranger]]}, "prompt")


def test_numbers_are_counted_wherever_a_piece_of_the_body_ends(monkeypatch):
    body = json.dumps({"a\\": ['1,"[2', 12.5e-30, -3, {"\\\\": [0, True, "\\"]}], "b": 777}).encode()
    for size in range(1, 9):
        monkeypatch.setattr("logitline.dialects.bodies.scanning._PIECE", size)
        assert count_numbers(body, Limits()) == 4


def test_numbers_beside_the_prompts_are_limited(api):
    with api.configured({"max_json_numbers": 10}):
        api.ok(COMPLETIONS, {"prompt": LONG, "allowed_token_ids": [5] * 10})
        error = api.error(COMPLETIONS, {"prompt": LONG, "allowed_token_ids": [5] * 11})
    assert "max_json_numbers" in error["message"]


def test_echoed_tokens_count_towards_the_replys_limit(api):
    body = {"prompt": [5] * 10, "n": 3, "max_tokens": 1}
    with api.configured({"max_logprob_values": 29}):
        api.ok(COMPLETIONS, body)
        assert "max_logprob_values" in api.refuses(COMPLETIONS, body | {"echo": True}, "echo")


def test_a_chat_without_a_length_ends_at_the_limit_instead_of_being_refused(api):
    body = {"messages": HELLO, "n": 16, "logprobs": True, "top_logprobs": 20, "ignore_eos": True, "seed": 1}
    with api.configured({"max_logprob_values": 16 * 21 * 5}):
        assert api.ok(CHAT, body)["choices"] == api.ok(CHAT, body | {"max_tokens": 5})["choices"]
        api.refuses(CHAT, body | {"max_tokens": 6}, "top_logprobs")


def test_a_request_with_more_choices_than_slots_leaves_room_for_others():
    with running_api(fake_engines("--step-delay", 0.01, "--slots", 16)) as api:
        body = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True, "n": 100}
        with api.open_socket(COMPLETIONS, body):
            wait_for(lambda: api.in_flight() == 14)
            assert api.choices(prompt="b", max_tokens=1)
            assert api.ok("/status")["open_requests"] == 1


def test_a_common_end_is_held_once_even_after_two_equal_prompts():
    stems = Stems()
    prompts = [[first, *LONG] for first in (1, 1, 2, 3, 4, 5, 1)]
    found = [stems.share(ids) for ids in prompts]
    assert found == prompts
    assert len({id(ids.runs[-1]) for ids in found[2:]}) == 1
    assert len(found[-1].runs[-1]) > 300
