import pytest

from tests.support.api import CHAT, HELLO


def prompt_of(api, messages, **options):
    reply = api.ok(CHAT, {"messages": messages, "max_tokens": 1, "return_token_ids": True} | options)
    return api.ok("/detokenize", {"tokens": reply["prompt_token_ids"]})["prompt"]


def test_the_template_makes_the_prompt(api):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "developer", "content": "Be brief", "type": "message"},
        {"role": "user", "content": parts},
    ]
    assert prompt_of(api, messages) == (
        "<|im_start|>system\nBe brief<|im_end|>\n<|im_start|>user\na\nb<|im_end|>\n<|im_start|>assistant\n"
    )


def test_tokenize_gives_the_ids_that_a_chat_would_have(api):
    reply = api.ok(CHAT, {"messages": HELLO, "max_tokens": 0, "return_token_ids": True})
    assert api.ok("/tokenize", {"messages": HELLO})["tokens"] == reply["prompt_token_ids"]
    api.refuses("/tokenize", {"messages": HELLO, "prompt": "a"}, "prompt")


def test_an_answer_can_be_prefilled(api):
    messages = [*HELLO, {"role": "assistant", "content": "Hi, I", "refusal": None, "tool_calls": None}]
    assert prompt_of(api, messages, continue_final_message=True).endswith("assistant\nHi, I")
    assert prompt_of(api, messages, add_generation_prompt=False).endswith("Hi, I<|im_end|>\n")


def test_entries_have_exactly_k_alternatives_and_their_own_bytes(api, fake):
    parts = api.ids("🦊")
    body = {"logprobs": True, "top_logprobs": 3, "allowed_token_ids": parts, "return_token_ids": True}
    reply = api.ok(CHAT, {"messages": HELLO, "max_completion_tokens": 6, "prompt_logprobs": 0} | body)
    [choice] = reply["choices"]
    entries = choice["logprobs"]["content"]
    assert [len(entry["top_logprobs"]) for entry in entries] == [3] * 6
    assert (
        bytes(b for entry in entries for b in entry["bytes"]).decode(errors="replace")
        == choice["message"]["content"]
    )
    scores = fake.scores(reply["prompt_token_ids"], entries[0]["id"], 3)
    assert (entries[0]["logprob"], entries[0]["rank"]) == (scores.logprob, scores.rank)
    assert [other["id"] for other in entries[0]["top_logprobs"]] == scores.top_ids
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]


def test_without_max_tokens_a_chat_runs_to_the_context(api):
    assert api.ok(CHAT, {"messages": HELLO, "ignore_eos": True})["usage"]["total_tokens"] == 512


def test_a_stream_opens_every_choice_with_its_role_and_ends_with_usage_on_request(api):
    body = {"messages": HELLO, "n": 2, "max_tokens": 2, "logprobs": True}
    *chunks, last = api.stream(CHAT, body | {"stream_options": {"include_usage": True}})
    assert [
        (c["index"], c["delta"]["role"], c["logprobs"]) for chunk in chunks[:2] for c in chunk["choices"]
    ] == [
        (0, "assistant", None),
        (1, "assistant", None),
    ]
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 4)
    assert not any("usage" in chunk for chunk in chunks + api.stream(CHAT, body))


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "content"),
        ({"messages": [{"role": "function", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].type"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"id": "1"}]}]},
            "messages[0].tool_calls[0].function",
        ),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 1025}, "top_logprobs"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_what_cannot_be_served_is_named(api, options, field):
    api.refuses(CHAT, {"messages": HELLO} | options, field)
