"""POST /detokenize with `messages`."""

from tests.support.agent import ASK, TOOLS, call
from tests.support.api import CHAT, HELLO


def parts(api, tokens, **fields):
    return api.ok("/detokenize", {"tokens": tokens, "messages": ASK} | fields)["parts"]


def test_ids_read_as_the_reply_that_they_were(agent):
    ids = agent.says(f"<think>\nTwo cities.\n</think>\n\nLet me see.\n{call('Oslo')}\n{call('Tromsø')}")
    message = agent.choice()["message"]
    thought, text, *calls = found = parts(agent, ids, tools=TOOLS)
    assert [part["type"] for part in found] == ["reasoning", "text", "tool_call", "tool_call"]
    assert (thought["text"], text["text"]) == (message["reasoning"], message["content"])
    assert [(each["id"], each["arguments"]) for each in calls] == [
        (each["id"], each["function"]["arguments"]) for each in message["tool_calls"]
    ]
    assert ids[thought["end"] - 1] == agent.ids("</think>")[0]
    written = agent.ok("/detokenize", {"tokens": ids[text["end"] : calls[0]["end"]]})["prompt"]
    assert (written.strip(), calls[1]["end"]) == (call("Oslo"), len(ids))
    assert [part["type"] for part in parts(agent, ids)] == ["reasoning", "text"]
    assert parts(agent, ids[:4]) == [{"type": "reasoning", "end": 4, "text": "Two cities"}]
    assert parts(agent, []) == [{"type": "text", "end": 0, "text": ""}]


def test_a_model_without_a_format_has_one_text(api):
    [choice] = api.ok(CHAT, {"messages": HELLO, "max_tokens": 5, "return_token_ids": True})["choices"]
    ended = choice["token_ids"] + api.ids("<|im_end|>") * (choice["finish_reason"] == "length")
    assert parts(api, ended) == [{"type": "text", "end": len(ended), "text": choice["message"]["content"]}]


def test_what_cannot_be_a_reply_is_refused(api):
    api.refuses("/detokenize", {"tokens": [5], "tools": TOOLS}, "tools")
    api.refuses("/detokenize", {"tokens": api.ids("a<|im_end|>b"), "messages": HELLO}, "tokens")
    assert api.error("/detokenize", {"tokens": [5] * 513, "messages": HELLO})["param"] == "tokens"
