"""Chat, Responses and Messages, through their SDKs."""

import json

import anthropic
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from pydantic import TypeAdapter

from tests.support.agent import ASK, CITY, TOOLS, WEATHER, call
from tests.support.api import CHAT

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
FIRST = f"<think>Ask.</think>One moment.\n{call('Oslo')}\n{call('Rome')}"
SECOND = "<think>Cold.</think>No: 9 °C."
FLAT = [{"type": "function", **WEATHER}]
CLAUDE = [{"name": "weather", "description": WEATHER["description"], "input_schema": CITY}]
NUMBERS = {"seed": 3, "return_token_ids": True}
LOGPROBS = ["message.output_text.logprobs"]


@pytest.fixture
def client(agent):
    with openai.OpenAI(base_url=f"{agent.url}/v1", api_key="-", max_retries=0) as client:
        yield client


@pytest.fixture
def claude(agent):
    with anthropic.Anthropic(base_url=agent.url, api_key="-", max_retries=0) as client:
        yield client


def chat_episode(client, stream):
    messages = [{"role": "system", "content": "Be brief."}, *ASK]
    while True:
        options = {"model": None, "messages": messages, "tools": TOOLS, "logprobs": True, "top_logprobs": 1}
        if stream:
            # The helper takes only strict tools.
            state = ChatCompletionStreamState()
            for chunk in client.chat.completions.create(**options, extra_body=NUMBERS, stream=True):
                state.handle_chunk(chunk)
            reply = state.get_final_completion()
        else:
            reply = client.chat.completions.create(**options, extra_body=NUMBERS)
        message = reply.choices[0].message
        calls = [(c.id, json.loads(c.function.arguments)) for c in message.tool_calls or ()]
        entries = [entry.to_dict() for entry in reply.choices[0].logprobs.content]
        yield reply.prompt_token_ids, message.reasoning, message.content, calls, entries
        if not calls:
            return
        messages += [message, *({"role": "tool", "tool_call_id": name, "content": "9"} for name, _ in calls)]


def responses_episode(client, stream):
    items = [*ASK]
    while True:
        options = {"model": None, "instructions": "Be brief.", "input": items, "tools": FLAT}
        options |= {"include": LOGPROBS, "top_logprobs": 1, "extra_body": NUMBERS}
        if stream:
            with client.responses.stream(**options) as events:
                reply = events.get_final_response()
        else:
            reply = client.responses.create(**options)
        calls = [(i.call_id, json.loads(i.arguments)) for i in reply.output if i.type == "function_call"]
        holders = [(item.content[0] if item.type == "message" else item).to_dict() for item in reply.output]
        entries = [entry for holder in holders for entry in holder["logprobs"]]
        yield reply.prompt_token_ids, reply.output[0].content[0].text, reply.output_text, calls, entries
        if not calls:
            return
        items += reply.output
        items += [{"type": "function_call_output", "call_id": name, "output": "9"} for name, _ in calls]


def messages_episode(claude, stream):
    messages, model = [*ASK], claude.models.list().data[0].id
    while True:
        options = {"model": model, "system": "Be brief.", "messages": messages, "tools": CLAUDE}
        counted = claude.messages.count_tokens(**options).input_tokens
        options |= {"max_tokens": 200, "extra_body": NUMBERS | {"logprobs": True, "top_logprobs": 1}}
        if stream:
            with claude.messages.stream(**options) as events:
                [numbers] = [event.delta for event in events if event.type == "message_delta"]
                reply = events.get_final_message()
        else:
            numbers = reply = claude.messages.create(**options)
        assert counted == reply.usage.input_tokens == len(numbers.prompt_token_ids)
        thought, said, *uses = reply.content
        assert reply.stop_reason == ("tool_use" if uses else "end_turn")
        calls = [(use.id, use.input) for use in uses]
        yield numbers.prompt_token_ids, thought.thinking, said.text, calls, numbers.logprobs
        if not calls:
            return
        results = [{"type": "tool_result", "tool_use_id": use.id, "content": "9"} for use in uses]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]


@pytest.mark.parametrize("stream", [False, True])
def test_an_episode_has_the_same_ids_and_bits_in_every_dialect(agent, client, claude, stream):
    ids = agent.says(FIRST, SECOND)
    first, second = expected = list(chat_episode(client, False))
    assert (first[1:3], second[1:4]) == (("Ask.", "One moment."), ("Cold.", "No: 9 °C.", []))
    assert [arguments for _, arguments in first[3]] == [{"city": "Oslo"}, {"city": "Rome"}]
    assert [entry["id"] for entry in first[4]] == ids
    assert list(chat_episode(client, stream)) == expected
    assert list(responses_episode(client, stream)) == expected
    assert list(messages_episode(claude, stream)) == expected


@pytest.mark.parametrize("text", [FIRST, SECOND, "", "<think>Only this", call("Oslo") + " Done."])
def test_the_events_of_a_response_are_the_sdks_and_add_up_to_it(agent, text):
    ids = agent.says(text)
    body = {"input": "Hi", "tools": FLAT, "include": LOGPROBS, "seed": 1}
    events = agent.events(RESPONSES, body)
    kinds = TypeAdapter(openai.types.responses.ResponseStreamEvent)
    assert [kinds.validate_python(event).sequence_number for event in events] == list(range(len(events)))
    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    assert [item | {"id": 0} for item in agent.ok(RESPONSES, body)["output"]] == [
        i | {"id": 0} for i in output
    ]
    for index, item in enumerate(output):
        deltas = [event for event in events if "delta" in event and event["output_index"] == index]
        assert "".join(event["delta"] for event in deltas) == (
            item.get("arguments") or item["content"][0]["text"]
        )
    assert sum(len(event["logprobs"]) for event in events if "delta" in event) == len(ids)


def test_a_reply_says_why_it_ended_and_counts_its_reasoning(agent):
    agent.says(SECOND)
    response = agent.ok(RESPONSES, {"input": "Hi", "max_output_tokens": 6, "store": True})
    assert (response["status"], response["incomplete_details"]) == (
        "incomplete",
        {"reason": "max_output_tokens"},
    )
    assert ([item["status"] for item in response["output"]], response["store"]) == (
        ["completed", "incomplete"],
        False,
    )
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == len(
        agent.ids("<think>Cold.</think>")
    )
    assert agent.ok(MESSAGES, {"messages": ASK, "max_tokens": 6})["stop_reason"] == "max_tokens"
    message = agent.ok(MESSAGES, {"messages": ASK, "stop_sequences": [": "]})
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", ": ")
    assert message["content"][-1] == {"type": "text", "text": "No"}


def test_each_dialects_options_become_those_of_the_chat(agent, monkeypatch):
    requests, start = [], agent.service.start
    monkeypatch.setattr(agent.service, "start", lambda request: requests.append(request) or start(request))
    same = {"seed": 1, "temperature": 0.5, "top_k": 3}
    named = {"type": "function", "function": {"name": "weather"}}
    cases = [
        (
            {"tools": TOOLS, "tool_choice": named, "reasoning_effort": "none"},
            {
                "tools": FLAT,
                "tool_choice": {"type": "function", "name": "weather"},
                "reasoning": {"effort": "none"},
            },
            {
                "tools": CLAUDE,
                "tool_choice": {"type": "tool", "name": "weather"},
                "thinking": {"type": "disabled"},
            },
        ),
        (
            {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
            {"tools": FLAT, "tool_choice": "required", "parallel_tool_calls": False},
            {"tools": CLAUDE, "tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
        ),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}},
            {"text": {"format": {"type": "json_schema", "name": "city", "schema": CITY}}},
            {"output_config": {"format": {"type": "json_schema", "schema": CITY}}},
        ),
    ]
    for chat, responses, messages in cases:
        agent.send(CHAT, {"messages": ASK, "max_tokens": 2} | same | chat)
        agent.send(RESPONSES, {"input": ASK, "max_output_tokens": 2} | same | responses)
        agent.send(MESSAGES, {"messages": ASK, "max_tokens": 2} | same | messages)
        first, second, third = (request.begins for request in requests)
        assert first == second == third
        assert first[0].params.grammar
        requests.clear()


def test_a_last_assistant_message_is_a_prefill_in_messages(agent):
    body = {"messages": [*ASK, {"role": "assistant", "content": "It is"}], "max_tokens": 1} | NUMBERS
    assert agent.ok(MESSAGES, body)["prompt_token_ids"][-2:] == agent.ids("It is")


@pytest.mark.parametrize(
    ("path", "options", "field"),
    [
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"conversation": "c"}, "conversation"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"truncation": "auto"}, "truncation"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        (RESPONSES, {"include": ["file_search_call.results"]}, "include[0]"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "1"}]}, "input[0].type"),
        (RESPONSES, {"input": [{"type": "function_call", "call_id": "1"}]}, "input[0].name"),
        (RESPONSES, {"input": []}, "input"),
        (RESPONSES, {"n": 2}, "n"),
        (RESPONSES, {"top_logprobs": 5000}, "top_logprobs"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        (MESSAGES, {"container": "c"}, "container"),
        (MESSAGES, {"tools": CLAUDE, "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        (MESSAGES, {"stop_sequences": ["a"] * 100}, "stop_sequences"),
        (
            MESSAGES,
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "messages[0].content[0].type",
        ),
        (
            MESSAGES,
            {"messages": [{"role": "user", "content": [{"type": "thinking", "thinking": ""}]}]},
            "messages[0].content",
        ),
    ],
)
def test_what_cannot_be_served_is_named(agent, path, options, field):
    agent.refuses(path, ({"input": "Hi"} if path == RESPONSES else {"messages": ASK}) | options, field)


def test_anthropics_key_and_errors(agent, claude):
    def count(client):
        return client.messages.count_tokens(model=agent.service.model_name, messages=ASK).input_tokens

    with agent.configured(api_key="secret"):
        assert count(claude.with_options(api_key="secret")) > 0
        with pytest.raises(anthropic.AuthenticationError) as caught:
            count(claude)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == (
        "error",
        "authentication_error",
    )


def test_a_failure_in_a_stream_is_raised_by_each_sdk(agent, client, claude, monkeypatch):
    agent.says("Hello")
    monkeypatch.setattr("logitline.dialects.blocks.call.BlockCall._steps", None)
    monkeypatch.setattr("logitline.api.wire._SLICE", 1)  # so that the first event has gone out
    with pytest.raises(openai.APIError, match="The server failed") as caught:
        list(client.responses.create(model=None, input="Hi", stream=True))
    assert not isinstance(caught.value, openai.APIStatusError)
    with pytest.raises(anthropic.APIError, match="The server failed") as caught:
        list(claude.messages.create(model=agent.service.model_name, messages=ASK, max_tokens=9, stream=True))
    assert caught.value.status_code == 200
