import pytest

from logitline.core.tokenizer import load_tokenizer
from logitline.dialects.labels.decisions_body import question_prompt
from tests.support.agent import ASK, TEMPLATE, write_agent_model
from tests.support.api import CHAT, HELLO

THOUGHT = "<think>\nIt is north.\n</think>\n\nNo."


def test_reasoning_has_its_own_field_unless_it_is_declined(agent):
    agent.says(THOUGHT)
    message = agent.choice(tools=[])["message"]
    assert (message["reasoning"], message["content"]) == ("It is north.", "No.")
    assert "reasoning" not in agent.choice(tools=[], include_reasoning=False)["message"]
    assert agent.choice(tools=[], separate_reasoning=False)["message"]["content"] == THOUGHT
    message = agent.choice(tools=[], max_tokens=4)["message"]
    assert (message["reasoning"], message["content"]) == ("It is", "")


def test_a_reply_without_markup_keeps_its_every_character(agent):
    agent.says(" \n<thin a < b \n")
    assert agent.choice()["message"]["content"] == " \n<thin a < b \n"


def test_a_released_family_keeps_reasoning_in_its_content_until_asked(agent, tmp_path, monkeypatch):
    monkeypatch.setattr(
        agent.service, "tokenizer", load_tokenizer(write_agent_model(tmp_path, model_type="qwen3"))
    )
    agent.says(THOUGHT)
    assert agent.choice(tools=[])["message"]["content"] == THOUGHT
    for asked in {}, {"tools": [], "separate_reasoning": True}, {"tools": [], "reasoning_effort": "low"}:
        assert agent.choice(**asked)["message"]["content"] == "No."
    with agent.configured(separate_reasoning=True):
        assert agent.choice(tools=[])["message"]["content"] == "No."


@pytest.mark.parametrize(
    ("prefill", "reply", "reasoning", "content"),
    [("<think>It is", " north.</think>No.", "north.", "No."), ("<", "b> No.", None, "b> No.")],
)
def test_a_prefill_decides_where_the_reply_starts(agent, prefill, reply, reasoning, content):
    agent.says(reply)
    body = {"messages": [*ASK, {"role": "assistant", "content": prefill}], "continue_final_message": True}
    message = agent.choice(**body)["message"]
    assert (message.get("reasoning"), message["content"]) == (reasoning, content)
    assert agent.choice(**body, echo=True)["message"]["content"] == prefill + content


def test_effort_and_the_pinned_date_reach_the_template(agent, api):
    assert "[effort high]" in agent.prompt(reasoning_effort="high")
    assert agent.prompt(reasoning_effort="none").endswith("<think></think>")
    assert "[03 Feb 2001]" in agent.prompt(chat_template_kwargs={"dated": True})
    api.ok(CHAT, {"messages": HELLO, "reasoning_effort": "none", "max_tokens": 1})
    api.refuses(CHAT, {"messages": HELLO, "reasoning_effort": "low"}, "reasoning_effort")


def test_a_decision_is_read_after_reasoning_that_the_template_opens(tmp_path):
    tokenizer = load_tokenizer(write_agent_model(tmp_path, TEMPLATE.replace("<think></think>", "<think>\n")))
    prompt = question_prompt(tokenizer, ASK, "Well?", {}, True)
    assert prompt.rpartition("assistant")[2].split() == ["<think>", "</think>"]
