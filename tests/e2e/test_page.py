"""The page in real Chromium, before a real router on fake engines."""

import json
import math
import os
import signal
import subprocess
import sys
import urllib.request

import pytest
from playwright.sync_api import expect

from logitline_protocol.fake import FINGERPRINT, FakeModel
from tests.support.browser import Tab, chromium
from tests.support.server import fake_engines, serve, wait_for

KEY = "open-sesame"
MARKUP = """<img src=x onerror="alert(1)"></span><b>it's</b> $HOME `id` \\n &amp;"""
END_ID = 2


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def server():
    """The page must show raw logprobs whatever the server's default is."""
    with serve({"logprobs_mode": "processed", "replicas": [fake_engines()]}) as server:
        yield server


@pytest.fixture(scope="module")
def locked():
    """It needs a key, and is slow enough to be watched."""
    replicas = [fake_engines("--step-delay", 0.02, "--slots", 4, "--features", "prompt,ids", count=2)]
    with serve({"api_key": KEY, "replicas": replicas}) as server:
        yield server


@pytest.fixture
def open_tab(browser):
    tabs = []

    def open_tab(server, key=None, **options):
        tabs.append(tab := Tab(browser.new_context(**options), server.url))
        if key:
            enter_key(tab, key)
        return tab

    yield open_tab
    for tab in tabs:
        tab.page.context.close()
    assert [problem for tab in tabs for problem in tab.problems] == []


@pytest.fixture
def tab(open_tab, server):
    return open_tab(server)


def enter_key(tab, key):
    tab.page.get_by_label("API key").fill(key)
    tab.page.keyboard.press("Enter")


def complete(server, prompt, **fields):
    body = {
        "prompt": prompt,
        "temperature": 0.7,
        "logprobs": 8,
        "logprobs_mode": "raw",
        "return_token_ids": True,
    }
    return server.call("/v1/completions", body | fields)[1]["choices"][0]


def percent(probability):
    return f"{100 * probability:.{2 if probability < 0.01 else 1}f}%"


def test_the_files_need_no_key_and_come_with_a_strict_policy(locked):
    with urllib.request.urlopen(locked.url) as response:
        policy = response.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    assert locked.call("/static/js/main.js")[0] == 200
    assert [locked.call(path)[0] for path in ("/static/js/", "/static/../__init__.py")] == [404, 404]


def test_a_generated_text_shows_the_servers_numbers(tab, server):
    tab.run("Once upon a time", max_tokens=24)
    seed = int(tab.figure("Seed").inner_text())
    choice = complete(server, "Once upon a time", max_tokens=24, seed=seed)
    logprobs = choice["logprobs"]["token_logprobs"]
    assert tab.tokens.count() == len(logprobs)
    assert tab.figure("Perplexity").inner_text() == f"{math.exp(-sum(logprobs) / len(logprobs)):.2f}"
    assert tab.figure("Fingerprint").inner_text() == FINGERPRINT
    levels = [sum(math.exp(value) < bound for bound in (0.5, 0.2, 0.05, 0.01)) for value in logprobs]
    assert tab.tokens.evaluate_all("all => all.map(token => +token.dataset.surprise)") == levels
    outlines = tab.view.locator("path").evaluate_all("all => all.map(path => path.getAttribute('d'))")
    assert [outline.count("M") for outline in outlines] == [levels.count(level) for level in range(5)]
    expect(tab.part("legend").locator("[data-surprise]")).to_have_count(5)


def test_hovering_shows_the_rank_and_the_alternatives(tab, server):
    tab.run("Once", max_tokens=6, seed=3)
    logprobs = complete(server, "Once", max_tokens=6, seed=3)["logprobs"]
    tab.tokens.nth(2).hover()
    expect(tab.figure("Rank")).to_have_text(str(logprobs["ranks"][2]))
    shares = [percent(math.exp(value)) for value in logprobs["top_logprobs"][2].values()]
    expect(tab.alternatives.locator(".bar-value")).to_have_text(shares)


def test_an_alternative_continues_by_ids_and_back_undoes_it(tab, server):
    tab.run("Once", max_tokens=6, seed=3)
    before = tab.tokens.all_text_contents()
    first = complete(server, "Once", max_tokens=6, seed=3)
    tab.view.get_by_label("Seed").fill("")
    tab.pick(2, 5)
    ids = first["prompt_token_ids"] + first["token_ids"][:2] + [first["logprobs"]["top_token_ids"][2][5]]
    assert (tab.posted[-1]["prompt"], tab.posted[-1]["seed"]) == (ids, 3)
    picked = list(first["logprobs"]["top_logprobs"][2])[5]
    rest = complete(server, ids, max_tokens=6, seed=3)["logprobs"]["tokens"]
    assert tab.tokens.all_text_contents() == [*before[:2], picked, *rest]
    assert tab.figure("Rank").inner_text() == "6"
    tab.press("Back")
    assert tab.tokens.all_text_contents() == before
    tab.press("More")
    assert tab.posted[-1]["prompt"] == first["prompt_token_ids"] + first["token_ids"]
    assert tab.tokens.count() == 12


def test_choosing_the_end_of_sequence_ends_the_text(tab):
    tab.go("Score")
    tab.run("Hi<|im_end|> there")
    tab.pick(1, -1)  # the token itself, which follows the top k
    assert tab.posted[-1]["allowed_token_ids"] == [END_ID]
    assert tab.tokens.all_text_contents() == ["Hi", "<|im_end|>"]
    expect(tab.part("progress")).to_have_text("The model ended it")


def test_alternatives_that_are_numbers_keep_their_ids(tab, server):
    # JavaScript sorts an object's keys that look like integers to the front.
    tab.go("Score")
    tab.run("a7")
    context, seven = server.call("/tokenize", {"prompt": "a7"})[1]["tokens"]
    tab.tokens.nth(1).click()
    assert tab.alternatives.last.locator(".bar-label").inner_text() == "7"
    assert tab.alternatives.last.get_attribute("title").startswith(f"id {seven},")
    assert tab.figure("Rank").inner_text() == str(FakeModel().scores([context], seven).rank)


def test_split_characters_line_breaks_and_special_tokens_are_legible(tab):
    tab.go("Score")
    tab.run("Hi 😀\n\t語\u202eend<|im_end|>")
    assert tab.part("tokens").text_content() == "Hi 😀\n\t語end<|im_end|>"
    marks = tab.view.locator("[data-mark]").evaluate_all("all => all.map(node => node.dataset.mark)")
    assert set(marks) == {"…", "↵", "→", "U+202E"}
    assert tab.tokens.evaluate_all("all => all.every(token => token.offsetWidth > 3)")
    expect(tab.view.locator(".special")).to_have_text("<|im_end|>")
    tab.tokens.nth(1).click()
    expect(tab.view.locator(".inspector h2")).to_have_text("␣\u2039F0 9F 98\u203a")
    tab.tokens.first.click()
    expect(tab.part("inspector")).to_contain_text("has no probability")


def test_a_chat_sends_its_history_with_the_chosen_branch(tab, server):
    tab.go("Chat")
    tab.run("Hello", system="Be brief.", max_tokens=4, seed=1)
    tab.pick(1, 3)
    opening = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    assert tab.posted[-1]["prompt"][:-2] == server.call("/tokenize", {"messages": opening})[1]["tokens"]
    answer = {"role": "assistant", "content": tab.part("tokens").text_content()}
    expect(tab.view.locator("textarea")).to_be_empty()
    tab.run("Again")
    assert tab.posted[-1]["messages"] == [*opening, answer, {"role": "user", "content": "Again"}]
    tab.press("New chat")
    tab.run("Fresh", system="")
    assert tab.posted[-1]["messages"] == [{"role": "user", "content": "Fresh"}]


def test_a_decision_shows_each_labels_probability(tab, server):
    tab.go("Decide")
    tab.view.get_by_role("button", name="Add a question").click()
    added = tab.view.get_by_role("group", name="Question").last
    added.get_by_label("Question", exact=True).fill("How much?")
    added.get_by_label("Kind").select_option("score")
    added.get_by_label("Labels").fill("low, high ,")
    tab.start("Some input")
    expect(tab.view.locator(".answer")).to_have_count(3)
    assert tab.posted[-1]["questions"][2]["levels"] == [{"label": "low"}, {"label": "high"}]
    predicate, *others = server.call("/v1/decisions", tab.posted[-1])[1]["answers"]
    shares = [predicate["probability"], 1 - predicate["probability"]]
    shares += [option["probability"] for answer in others for option in answer["probabilities"]]
    shown = tab.view.locator(".bar").evaluate_all(
        "all => all.map(bar => bar.style.getPropertyValue('--share'))"
    )
    assert [float(share.rstrip("%")) / 100 for share in shown] == pytest.approx(shares)
    expect(tab.view.locator(".bar-label")).to_have_text(
        ["Yes", "No", "Negative", "Neutral", "Positive", "low", "high"]
    )


def test_text_stays_text(tab):
    for view, place in [("Generate", "lead"), ("Chat", "turns"), ("Score", "tokens")]:
        tab.go(view)
        tab.run(MARKUP)
        assert tab.part(place).text_content() == MARKUP
    tab.go("Decide")
    tab.view.get_by_label("Labels").last.fill(f"{MARKUP}, b")
    tab.start(MARKUP)
    expect(tab.view.locator(".bar-label").nth(2)).to_have_text(MARKUP)
    expect(tab.page.locator("main img, main b")).to_have_count(0)


def test_the_keyboard_alone_generates_inspects_and_continues(tab):
    keys = tab.page.keyboard
    tab.view.get_by_label("Seed").fill("3")
    tab.view.get_by_label("Prompt").press("Control+Enter")
    tab.settle()
    for _ in range(7):  # five settings and the button come first
        keys.press("Tab")
    expect(tab.tokens.first).to_be_focused()
    keys.press("ArrowDown")
    assert tab.page.locator(":focus").bounding_box()["y"] > tab.tokens.first.bounding_box()["y"]
    for key in ["Home", "ArrowRight", "Enter", "Escape", "ArrowRight", "Enter", "ArrowDown", "Enter"]:
        keys.press(key)
    tab.settle()
    expect(tab.view.locator(".picked")).to_be_focused()
    expect(tab.part("inspector")).to_contain_text("position 3")
    expect(tab.figure("Rank")).to_have_text("2")


def test_a_refusal_is_readable_and_loses_nothing(tab):
    tab.go("Chat")
    tab.run("Hello", max_tokens=4, seed=1)
    tab.run("A long one", max_tokens=99_999)
    expect(tab.error).to_contain_text("maximum context length is 8192")
    expect(tab.tokens).to_have_count(4)
    expect(tab.view.locator("textarea")).to_have_value("A long one")
    tab.page.context.set_offline(True)
    tab.run("A short one", max_tokens=4)
    expect(tab.error).to_contain_text("The server does not answer")
    expect(tab.page.locator("header")).to_contain_text("unreachable")
    tab.page.context.set_offline(False)
    tab.run("A short one")
    expect(tab.error).to_be_hidden()


def test_nothing_overflows_a_narrow_dark_screen(open_tab, server, tab):
    narrow = open_tab(server, viewport={"width": 320, "height": 640}, color_scheme="dark")
    for view in ["Generate", "Chat", "Score", "Decide", "Replicas"]:
        narrow.go(view)
        if view != "Replicas":
            narrow.start("x" * 200)
            narrow.view.get_by_text("This request as code").click()
        if narrow.tokens.count():
            narrow.tokens.last.focus()
        assert narrow.page.evaluate("document.documentElement.scrollWidth") == 320, view
    red = "parseInt(getComputedStyle(document.body).backgroundColor.slice('rgb('.length))"
    assert narrow.page.evaluate(red) < 50 and tab.page.evaluate(red) > 200


def test_the_page_asks_for_the_key_and_keeps_it_for_the_tab(open_tab, locked):
    tab = open_tab(locked)
    expect(tab.page.get_by_label("API key")).to_be_focused()
    tab.run("Once", max_tokens=2, seed=1)
    expect(tab.error).to_contain_text("API key")
    enter_key(tab, "wrong")
    expect(tab.page.get_by_text("refused that API key")).to_be_visible()
    enter_key(tab, KEY)
    tab.page.reload()
    tab.run("Once", max_tokens=2, seed=1)
    expect(tab.tokens).to_have_count(2)
    expect(tab.page.get_by_label("API key")).to_be_hidden()


def test_the_code_repeats_the_request_without_holding_the_key(open_tab, locked):
    tab = open_tab(locked, KEY, permissions=["clipboard-read", "clipboard-write"])
    tab.go("Chat")
    tab.run(f"{MARKUP}\n😀", max_tokens=3)
    tab.view.get_by_text("This request as code").click()
    for language, interpreter in [("curl", "sh"), ("Python", sys.executable)]:
        tab.press(language)
        tab.part("copy").click()
        code = tab.part("code").text_content()
        wait_for(lambda code=code: tab.page.evaluate("navigator.clipboard.readText()") == code)
        assert KEY not in code
        printed = subprocess.check_output(
            [interpreter, "-c", code], env=os.environ | {"LOGITLINE_API_KEY": KEY}
        )
        entries = json.loads(printed)["choices"][0]["logprobs"]["content"]
        assert f"{sum(entry['logprob'] for entry in entries):.3f}" == tab.figure("Total logprob").inner_text()


def test_tokens_stream_in_while_the_replicas_show_the_load_and_stop_frees_it(open_tab, locked):
    tab = open_tab(locked, KEY)
    tab.start("Once", max_tokens=8000, seed=1)
    expect(tab.tokens.nth(3)).to_be_visible()
    tab.go("Replicas")
    expect(tab.figure("Serving")).to_have_text("2 of 2")
    expect(tab.view.get_by_role("article").filter(has_text="1 of 4")).to_have_count(1)
    tab.go("Generate")
    tab.press("Stop")
    expect(tab.part("progress")).to_have_text("Cut short")
    expect(tab.error).to_be_hidden()
    tab.go("Replicas")
    expect(tab.figure("In flight")).to_have_text(["0", "0"])


def test_an_error_in_mid_stream_keeps_the_tokens_and_names_the_cause(open_tab, locked):
    tab = open_tab(locked, KEY)
    tab.start("Once", max_tokens=8000, seed=1)
    expect(tab.tokens.nth(3)).to_be_visible()
    (busy,) = (replica for replica in locked.serving() if replica["in_flight"])
    os.kill(busy["pid"], signal.SIGKILL)  # these engines do not declare `exact`, so the reply cannot resume
    expect(tab.error).to_contain_text("replica")
    assert tab.tokens.count() > 3
    tab.go("Replicas")
    expect(tab.view.get_by_text("Last lost")).to_be_visible()
    wait_for(lambda: len(locked.serving()) == 2)
