"""Tokens, their numbers and the plot."""

import math
import re

from playwright.sync_api import expect

from logitline_protocol.fake import FINGERPRINT, FakeModel
from tests.e2e.page.oracle import complete, levels, outlines, scored, surprises, total
from tests.support.browser import NARROW

MARKUP = """<img src=x onerror="alert(1)"></span><b>it's</b> $HOME `id` \\n &amp;"""
EMOJI = ["❤️", "👍🏽", "🇫🇷", "👩‍💻"]


def percent(probability):
    return f"{100 * probability:.{2 if probability < 0.01 else 1}f}%"


def test_a_generated_text_shows_the_servers_numbers(tab, server):
    tab.open(server.url).run("Once upon a time", max_tokens=24)
    seed = int(tab.figure("Seed").inner_text())
    entries = complete(server, "Once upon a time", max_tokens=24, seed=seed)["logprobs"]
    logprobs = entries["token_logprobs"]
    assert tab.figure("Perplexity").inner_text() == f"{math.exp(-sum(logprobs) / len(logprobs)):.2f}"
    assert tab.figure("Fingerprint").inner_text() == FINGERPRINT
    assert levels(tab.tokens) == surprises(logprobs)
    bars = [level for level, outline in outlines(tab).items() for _ in range(outline.count("M"))]
    assert bars == sorted(surprises(logprobs))
    expect(tab.part("legend").locator("[data-level]")).to_have_count(5)


def test_pointing_shows_a_token_until_one_is_clicked(tab, server):
    tab.open(server.url).run("Once", max_tokens=6, seed=3)
    logprobs = complete(server, "Once", max_tokens=6, seed=3)["logprobs"]
    tab.tokens.nth(2).hover()
    expect(tab.figure("Rank")).to_have_text(str(logprobs["ranks"][2]))
    shares = [percent(math.exp(value)) for value in logprobs["top_logprobs"][2].values()]
    expect(tab.alternatives.locator(".bar-value")).to_have_text(shares)

    chart, inspector = tab.part("chart"), tab.part("inspector")
    width = chart.bounding_box()["width"]
    first, last = ({"x": share * width, "y": 5} for share in (0.05, 0.95))
    for click, position in (tab.tokens.nth(3).click, 4), (lambda: chart.click(position=first), 1):
        click()
        chart.hover(position=last)
        assert f"position {position} " in inspector.inner_text()
    tab.part("close").click()
    chart.hover(position=last)
    expect(inspector).to_contain_text("position 6 ")


def test_a_digit_and_the_end_of_sequence_are_alternatives_like_any_other(tab, server):
    # JavaScript sorts an object's keys that look like integers to the front.
    tab.open(server.url, "Score").run("a7<|im_end|> there")
    context, seven, end = server.ids("a7<|im_end|>")
    tab.tokens.nth(1).click()
    assert tab.alternatives.last.locator(".bar-label").inner_text() == "7"
    assert tab.alternatives.last.get_attribute("title").startswith(f"id {seven},")
    assert tab.figure("Rank").inner_text() == str(FakeModel(vocab=49_200).scores([context], seven).rank)
    tab.pick(2, -1)  # the token itself, which follows the top k
    assert tab.posted[-1]["allowed_token_ids"] == [end]
    assert tab.tokens.all_text_contents() == ["a", "7", "<|im_end|>"]
    expect(tab.status).to_have_text("The model ended it")
    expect(tab.button("More")).to_be_disabled()


def test_every_character_is_whole_on_screen_and_in_the_clipboard(tab, server):
    text = f"Hi 😀\n\t語\u202eend I {' '.join(EMOJI)} e\u0301<|im_end|>"
    tab.open(server.url, "Score").run(text)
    pieces = tab.tokens.all_text_contents()
    assert "".join(pieces) == text
    assert {*EMOJI, "e\u0301"} <= {piece.strip() for piece in pieces}
    marks = tab.view.locator("[data-mark]").evaluate_all("all => all.map(node => node.dataset.mark)")
    assert marks == ["↵", "→", "U+202E"]
    assert tab.tokens.evaluate_all("all => all.every(token => token.offsetWidth > 3)")
    end = pieces.index("end")
    assert tab.tokens.nth(end).bounding_box()["x"] < tab.tokens.nth(end + 1).bounding_box()["x"]
    expect(tab.view.locator(".special")).to_have_text("<|im_end|>")
    tab.tokens.nth(1).click()
    expect(tab.view.locator(".inspector h2")).to_have_text("␣\u2039F0 9F 98\u203a")
    tab.tokens.first.click()
    expect(tab.part("inspector")).to_contain_text("has no probability")

    tab.blocks.evaluate("block => getSelection().selectAllChildren(block)")
    tab.page.keyboard.press("Control+C")
    assert tab.page.evaluate("navigator.clipboard.readText()") == text


def test_each_paragraph_has_its_own_direction(tab, server):
    tab.open(server.url, "Score").run("שלום!\nHello there!")
    middle = tab.blocks.bounding_box()["x"] + tab.blocks.bounding_box()["width"] / 2
    left = tab.tokens.evaluate_all("all => all.map(token => token.getBoundingClientRect().left)")
    hebrew_end = tab.tokens.all_text_contents().index("!")
    assert middle < left[hebrew_end] < left[0]
    assert left[-3] < left[-2] < left[-1] < middle


def test_the_keyboard_alone_generates_inspects_and_continues(tab, server):
    keys = tab.open(server.url).page.keyboard
    tab.fill(seed=3, max_tokens=40)
    tab.field("text").press("Control+Enter")
    tab.settle()
    for _ in range(10):  # six settings and three buttons come first
        keys.press("Tab")
    expect(tab.tokens.first).to_be_focused()
    keys.press("ArrowDown")
    assert tab.page.locator(":focus").bounding_box()["y"] > tab.tokens.first.bounding_box()["y"]
    for key in ["Home", "ArrowRight", "Enter", "Escape", "ArrowRight", "Enter", "ArrowDown", "Enter"]:
        keys.press(key)
    tab.settle()
    expect(tab.part("inspector")).to_contain_text("position 3")
    expect(tab.figure("Rank")).to_have_text("2")
    keys.press("Escape")
    expect(tab.view.locator(".picked")).to_be_focused()


def test_a_narrow_screen_keeps_a_lone_surprise_and_a_tapped_tokens_numbers_in_view(tab, server):
    likely = complete(server, "Once", max_tokens=1000, temperature=0, ignore_eos=True, logprobs=0)
    server.says_ids([*likely["token_ids"][:500], *server.ids("!")], after="Once")
    tab.open(server.url, size=NARROW).run("Once", max_tokens=1000, temperature=0, top=2)
    colours = levels(tab.tokens)
    assert (len(colours), colours.count("s4"), colours[500]) == (1000, 1, "s4")
    bar = tab.view.locator("path[data-level=s4]")
    assert bar.bounding_box()["width"] > 2
    bar.click()
    expect(tab.part("inspector")).to_contain_text("position 501 ")
    tab.part("close").click()

    token = tab.tokens.nth(505)
    token.evaluate("token => token.scrollIntoView({block: 'end'})")
    token.click()
    expect(tab.figure("Rank")).to_be_in_viewport(ratio=1)
    expect(tab.alternatives.last).to_be_in_viewport(ratio=1)
    box = token.bounding_box()
    assert 0 < box["y"] + box["height"] < tab.part("inspector").bounding_box()["y"]


def test_text_stays_text_and_overflows_no_narrow_screen_in_light_or_dark(tab, server):
    text, red = MARKUP + "x" * 200, "parseInt(getComputedStyle(document.body).backgroundColor.slice(4))"
    tab.open(server.url, size={"width": 320, "height": 640})
    tab.page.emulate_media(color_scheme="dark")
    assert tab.page.evaluate(red) < 50
    tab.page.emulate_media(color_scheme="light")
    assert tab.page.evaluate(red) > 200
    tab.page.locator(".request").evaluate_all("all => all.forEach(details => details.open = true)")
    short = {"max_tokens": 1}
    for view, settings in {
        "Generate": short,
        "Chat": short,
        "Score": {},
        "Compare": {},
        "Decide": {},
    }.items():
        tab.go(view)
        if view == "Decide":
            tab.field("labels").last.fill(f"{text}\nb")
        tab.run(text, **settings)
        assert text in tab.view.locator(".result").text_content()
        assert tab.page.evaluate("document.documentElement.scrollWidth") == 320, view
    expect(tab.view.locator(".bar-label").nth(2)).to_have_text(text)
    expect(tab.page.locator("main img, main b")).to_have_count(0)
    tab.go("Replicas")
    assert tab.page.evaluate("document.documentElement.scrollWidth") == 320


def test_a_comparison_colours_each_token_by_the_difference(tab, server):
    text = "The sea was calm that night, and the moon lay on it like a coin."
    tab.open(server.url, "Compare")
    expect(tab.field("other")).to_have_value("poet")
    tab.run(text)
    base, poet = scored(server, text), scored(server, text, model="poet")
    differences = [b - a for a, b in zip(base, poet, strict=True)]
    steps = [sum(math.exp(abs(each)) >= ratio for ratio in (1.2, 2, 10)) for each in differences]
    colours = [f"{'ab'[each > 0]}{n}" if n else "alike" for each, n in zip(differences, steps, strict=True)]
    assert levels(tab.tokens) == [None, *colours] and {"a3", "b3"} <= set(colours)
    expect(tab.figure("Total logprob")).to_have_text([total(base), total(poet)])
    expect(tab.figure("B minus A")).to_have_text(f"{sum(differences):+.3f}")
    heights = [-float(size) for size in re.findall(r"v(\S+?)h", outlines(tab)["b3"])]
    assert heights == [each for each in differences if each >= math.log(10)]
    tab.tokens.nth(3).click()
    expect(tab.figure("Logprob")).to_have_text([f"{base[2]:.4f}", f"{poet[2]:.4f}"])
    tab.field("other").select_option("")
    tab.press("Compare")
    assert set(levels(tab.tokens)[1:]) == {"alike"}
