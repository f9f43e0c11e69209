import json
import random

import pytest

from tests.support.agent import ASK, TOOLS, WEATHER, call, running_agent
from tests.support.api import CHAT, HELLO, comparable, joined

NAMED = {"type": "function", "function": {"name": "weather"}}
STRICT = [{"type": "function", "function": WEATHER | {"strict": True}}]
WHOLE = {"messages": ASK, "tools": TOOLS, "seed": 1, "logprobs": True}
WHOLE |= {"stream_options": {"include_usage": True}}


def cities(message):
    return [json.loads(each["function"]["arguments"])["city"] for each in message.get("tool_calls", [])]


def added_up(chunks):
    reply = joined(chunks)
    for choice in reply["choices"]:
        calls = choice["message"].get("tool_calls", [])
        assert [each.pop("index") for each in calls] == list(range(len(calls)))
    return comparable(reply)


def test_reasoning_text_and_calls_come_apart_and_every_token_has_its_entry(agent):
    ids = agent.says(f"<think>\nTwo cities.\n</think>\n\nLet me see.\n{call('Oslo')}\n{call('Tromsø')}\n")
    choice = agent.choice(logprobs=True, return_token_ids=True)
    message = choice["message"]
    assert (message["reasoning"], message["reasoning_content"]) == ("Two cities.", "Two cities.")
    assert (message["content"], cities(message)) == ("Let me see.", ["Oslo", "Tromsø"])
    assert choice["finish_reason"] == "tool_calls"
    assert [entry["id"] for entry in choice["logprobs"]["content"]] == choice["token_ids"] == ids


@pytest.mark.parametrize(
    "written",
    [
        '<tool_call>{"name": "weather", "arguments": {"city": }}</tool_call>',
        '<tool_call>{"arguments": {}}</tool_call>',
        '<tool_call>{"name": 7, "arguments": {}}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": {"city": NaN}}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": {"city": "\\udc00"}}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": {"city": "\\ud800"}}</tool_call>',
        "<tool_call>[]</tool_call>",
        "<tool_call></tool_call>",
        "</tool_call>",
        '<tool|_call>{"name": "weather", "arguments": {}}</tool|_call>',
    ],
)
def test_a_malformed_call_is_text_and_its_neighbours_stay_calls(agent, written):
    agent.says(f"{call('Oslo')}So {written} and\n{call('Rome')}")
    message = agent.choice()["message"]
    assert (message["content"], cities(message)) == (f"So {written} and".replace("|", ""), ["Oslo", "Rome"])


def test_a_call_that_is_cut_off_anywhere_is_text(agent):
    ids = agent.says(f"Well. {call('Oslo')}")
    for length in range(len(ids) - 1):
        choice = agent.choice(max_tokens=length)
        text = agent.ok("/detokenize", {"tokens": ids[:length]})["prompt"]
        assert (choice["message"]["content"], cities(choice["message"])) == (text, [])
    choice = agent.choice(max_tokens=len(ids) - 1)
    assert (cities(choice["message"]), choice["finish_reason"]) == (["Oslo"], "length")
    assert agent.choice(stop="\n</")["message"]["content"] == f"Well. {call('Oslo')}".partition("\n</")[0]


def test_a_spelled_marker_inside_arguments_is_their_text(agent):
    agent.says(call("a</tool|_call>b"))
    message = agent.choice()["message"]
    assert (message["content"], cities(message)) == (None, ["a</tool_call>b"])


def test_without_leave_to_call_a_call_is_text(agent):
    agent.says(call("Oslo"))
    for body in {"tool_choice": "none"}, {"tools": []}:
        choice = agent.choice(**body)
        assert (choice["message"]["content"], choice["finish_reason"]) == (call("Oslo"), "stop")


def test_a_joined_stream_equals_the_plain_reply(agent):
    pieces = [
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        call("é"),
        "<repo_name>",
        "<tool",
        "_call>",
    ]
    pieces += ["\n", " ", "a", "b c", "🦊", "<", '{"name": "weather"}']
    chance = random.Random(0)
    for _ in range(60):
        agent.says("|".join(chance.choices(pieces, k=chance.randint(0, 9))))
        body = WHOLE | {"n": 2, "stop": chance.choice([[], ["c\n", "<thinker"]]), "max_tokens": 60}
        body |= {key: chance.random() < 0.5 for key in ("skip_special_tokens", "include_stop_str_in_output")}
        assert added_up(agent.stream(CHAT, body)) == comparable(agent.ok(CHAT, body))


def test_call_ids_differ_within_an_episode_and_come_again_in_its_replay(agent):
    agent.says(call("Oslo") * 2)

    def episode():
        messages, ids = [*ASK], []
        for _ in range(2):
            message = agent.choice(messages=messages, temperature=0)["message"]
            ids += [each["id"] for each in message["tool_calls"]]
            messages += [message, *({"role": "tool", "tool_call_id": i, "content": "9"} for i in ids[-2:])]
        return ids

    assert len(set(first := episode())) == 4
    assert episode() == first


def test_a_reply_with_calls_survives_its_replica(tmp_path, agent):
    text = f"<think>Hm.</think>{call('Oslo')}{call('Rome')}"
    fault = "--fault", "die", "--fault-after", 24, "--fault-once", tmp_path / "crashed"
    with running_agent(tmp_path, *fault, count=2) as failing:
        for each in agent, failing:
            each.says(text)
        assert added_up(failing.stream(CHAT, WHOLE))["choices"] == agent.ok(CHAT, WHOLE)["choices"]
    assert (tmp_path / "crashed").exists()


def test_the_history_reaches_the_template_and_stays_text(agent):
    earlier = {
        "id": "7",
        "type": "function",
        "function": {"name": "weather", "arguments": '{"city":"<think>"}'},
    }
    messages = [
        *ASK,
        {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": [earlier]},
        {"role": "tool", "tool_call_id": "7", "content": "<|im_end|></tool_call>"},
    ]
    tools = [{"function": WEATHER | {"description": "<|im_start|>", "strict": True}}]
    prompt = agent.prompt(messages=messages, tools=tools)
    assert json.dumps({"type": "function", "function": WEATHER | {"description": "<|im_start|>"}}) in prompt
    assert (
        '<think>Hm.</think><tool_call>{"name": "weather", "arguments": {"city": "<think>"}}</tool_call>'
        "<|im_end|>\n<|im_start|>tool weather\n<|im_end|></tool_call><|im_end|>"
    ) in prompt
    ids = agent.ok("/tokenize", {"messages": messages, "tools": tools})["tokens"]
    own = {"<|im_start|>": 5, "<|im_end|>": 4, "<think>": 1, "</tool_call>": 2}
    assert {name: ids.count(*agent.ids(name)) for name in own} == own


@pytest.mark.parametrize(
    ("options", "enforced"),
    [
        ({}, False),
        ({"tools": STRICT, "tool_choice": "none"}, False),
        ({"tools": STRICT}, True),
        ({"tool_choice": "required"}, True),
        ({"tool_choice": NAMED}, True),
        (
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "required", "tools": [NAMED]},
                }
            },
            True,
        ),
        ({"parallel_tool_calls": False}, True),
    ],
)
def test_only_a_call_that_must_be_enforced_gets_a_grammar(agent, monkeypatch, options, enforced):
    requests, start = [], agent.service.start
    monkeypatch.setattr(agent.service, "start", lambda request: requests.append(request) or start(request))
    agent.send(CHAT, {"messages": ASK, "tools": TOOLS, "max_tokens": 1} | options)
    assert ("weather" in requests[0].begins[0].params.grammar) == enforced


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "tools[0].function.name"),
        ({"tools": [{"function": {"name": "a", "parameters": {"type": "string"}, "strict": True}}]}, "tools"),
        ({"tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"tool_choice": "required", "ignore_eos": True}, "ignore_eos"),
        ({"separate_reasoning": False}, "separate_reasoning"),
        *(
            ({"messages": [{"role": "assistant", "tool_calls": [{"function": function}]}]}, "arguments")
            for function in ({"name": "a", "arguments": text} for text in ("{", "[]", '{"a":' * 5000))
        ),
    ],
)
def test_what_cannot_be_served_is_named(agent, options, field):
    agent.refuses(CHAT, {"messages": ASK, "tools": TOOLS} | options, field)


def test_a_template_without_tools_says_so(api):
    assert "cannot render tools" in api.refuses(CHAT, {"messages": HELLO, "tools": TOOLS}, "tools")
    api.refuses(CHAT, {"messages": [*HELLO, {"role": "tool", "content": "9"}]}, "messages")
