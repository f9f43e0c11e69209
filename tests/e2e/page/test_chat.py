import json

from playwright.sync_api import expect

from tests.e2e.page.oracle import levels, surprises
from tests.support.agent import END, call
from tests.support.api import CHAT

THOUGHT = "<think>\nIt is north.\n</think>\n\n"
OSLO, BERGEN = call("Oslo", "temperature"), call("Bergen", "temperature")


def blocks(tab):
    return tab.blocks.evaluate_all("all => all.map(block => [block.dataset.heading, block.textContent])")


def test_a_chat_sends_its_history_with_the_chosen_branch(tab, server):
    tab.open(server.url, "Chat").view.get_by_text("System message, tools").click()
    tab.run("Hello", system="Be brief.", max_tokens=4, seed=1)
    tab.pick(1, 3)
    opening = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    assert tab.posted[-1]["prompt"][:-2] == server.ok("/tokenize", {"messages": opening})["tokens"]
    answer = {"role": "assistant", "content": tab.blocks.last.text_content()}
    expect(tab.field("text")).to_be_empty()
    tab.run("Again")
    assert tab.posted[-1]["messages"] == [*opening, answer, {"role": "user", "content": "Again"}]

    whole = blocks(tab)
    tab.press("New chat")
    tab.run("Fresh", system="")
    assert tab.posted[-1]["messages"] == [{"role": "user", "content": "Fresh"}]
    tab.press("Back")
    expect(tab.field("text")).to_have_value("Fresh")
    tab.press("Back")
    assert blocks(tab) == whole
    tab.pick(0, 2)  # in the first answer, which is then the last
    assert [text for _, text in blocks(tab)[:-1]] == ["Be brief.", "Hello"]


def test_reasoning_and_calls_have_their_tokens_colours_and_results_go_back(tab, server):
    server.says(f"{THOUGHT}Let me see.\n{OSLO}\n{BERGEN}", after_result="Cold.")
    tab.open(server.url, "Chat").view.get_by_text("System message, tools").click()
    tab.run("Is it warm?", tools="[{")
    assert tab.complaint().startswith("Tools must be a JSON list") and not tab.posted
    tab.fill(tools="")
    tab.press("Fill in an example tool")
    tab.field("effort").select_option("high")
    tab.press("Send")
    assert blocks(tab) == [
        ["", "Is it warm?"],
        ["Reasoning", THOUGHT],
        ["", "Let me see.\n"],
        ["Call of temperature", f"{OSLO}\n"],
        ["Call of temperature", BERGEN + END],
    ]
    expect(tab.status).to_have_text("It called a tool")
    assert tab.posted[-1]["reasoning_effort"] == "high"
    [choice] = server.ok(CHAT, tab.posted[-1] | {"stream": False})["choices"]
    assert levels(tab.tokens) == surprises([entry["logprob"] for entry in choice["logprobs"]["content"]])

    tab.view.get_by_label("Oslo").and_(tab.page.locator("textarea")).fill("9")
    tab.reload()
    tab.view.get_by_label("Bergen").and_(tab.page.locator("textarea")).fill("7")
    tab.press("Send")
    _, answer, *results = tab.posted[-1]["messages"]
    assert answer == {
        name: choice["message"][name] for name in ("role", "content", "reasoning", "tool_calls")
    }
    assert [(result["tool_call_id"], result["content"]) for result in results] == [
        (each["id"], value) for each, value in zip(answer["tool_calls"], "97", strict=True)
    ]
    assert blocks(tab)[-3:] == [["Tool result", "9"], ["Tool result", "7"], ["", f"Cold.{END}"]]


def test_an_answer_that_goes_on_by_ids_still_has_its_parts(tab, server):
    reply = server.says(THOUGHT + OSLO)
    tab.open(server.url, "Chat").view.get_by_text("System message, tools").click()
    tab.run("Is it warm?", tools=json.dumps({"name": "temperature"}), max_tokens=4)
    assert blocks(tab)[1:] == [["Reasoning", "<think>\nIt is"]]
    server.says_ids(reply[4:], after="<|im_start|>")
    tab.fill(max_tokens=99)
    tab.press("More")
    assert blocks(tab)[1:] == [["Reasoning", THOUGHT], ["Call of temperature", OSLO + END]]
    expect(tab.part("results")).to_have_text('Result of temperature {"city": "Oslo"}')


def test_enter_during_a_reply_sends_nothing_and_a_refusal_keeps_the_message(tab, slow):
    tab.open(slow.url, "Chat").start("Hello", max_tokens=8000, seed=1)
    expect(tab.tokens.nth(3)).to_be_visible()
    tab.fill(text="Too soon")
    tab.field("text").press("Enter")
    expect(tab.status).to_have_text("Working…")
    tab.press("Stop")
    expect(tab.status).to_have_text("You stopped it")
    assert (len(tab.posted), tab.runs()) == (1, 1)
    before = blocks(tab)
    tab.fill(max_tokens=99_999)
    tab.field("text").press("Enter")
    expect(tab.error).to_contain_text("maximum context length is 8192")
    expect(tab.field("text")).to_have_value("Too soon")
    assert blocks(tab) == before


def test_a_null_in_a_tool_is_none_in_python(tab, server):
    tool = {"name": "temperature", "parameters": {"type": "object", "default": None}}
    tab.open(server.url, "Chat").view.get_by_text("System message, tools").click()
    tab.run("Is it warm?", tools=json.dumps(tool), max_tokens=2)
    tab.view.get_by_text("This request as code").click()
    tab.press("Python")
    expect(tab.part("code")).to_contain_text('"default": None')
