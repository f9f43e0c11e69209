"""No step loses anything, and what is shown says what made it."""

from playwright.sync_api import expect

from tests.e2e.page.oracle import complete, scored, total
from tests.support.browser import NARROW


def state(tab):
    values = tab.view.locator("[name]").evaluate_all("all => all.map(field => field.value)")
    return tab.text(), tab.part("summary").inner_text(), tab.status.inner_text(), values


def test_an_alternative_and_more_continue_by_ids(tab, server):
    tab.open(server.url).run("Once", max_tokens=6, seed=3)
    before = tab.tokens.all_text_contents()
    first = complete(server, "Once", max_tokens=6, seed=3)
    tab.fill(seed="")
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
    expect(tab.figure("Tokens")).to_have_text(["12"])


def test_every_step_is_undone_and_redone_with_its_form_and_survives_a_reload(tab, server):
    tab.open(server.url).run("Once", max_tokens=3, seed=1)
    states = [state(tab)]
    tab.press("More")
    states.append(state(tab))
    tab.run("Twice", temperature=1.5, seed=2)
    tab.fill(text="Not yet sent")
    states.append(state(tab))
    assert len({text for text, *_ in states}) == 3

    tab.press("Back")
    tab.reload()
    assert state(tab) == states[1]
    for button, index in ("Back", 0), ("Forward", 1), ("Forward", 2):
        tab.press(button)
        assert state(tab) == states[index]
    expect(tab.button("Forward")).to_be_disabled()

    tab.button("Back").dblclick()
    tab.run("Another way")
    tab.press("Back")
    assert state(tab) == states[0]
    tab.part("runs").select_option(label="3. Twice")
    assert state(tab) == states[2]

    tab.page.once("dialog", lambda dialog: dialog.accept())
    with tab.page.expect_event("load"):
        tab.page.get_by_role("button", name="Delete them").click()
    expect(tab.part("runs")).to_have_text("No runs yet")


def test_a_double_click_counts_once_and_its_control_keeps_its_place_and_the_focus(tab, server):
    def twice(control):
        control.scroll_into_view_if_needed()
        box = control.bounding_box()
        tab.page.mouse.move(box["x"] + 20, box["y"] + 10)
        for count in 1, 2:  # the page has changed by the second
            tab.page.mouse.down(click_count=count)
            tab.page.mouse.up(click_count=count)
            tab.settle()
        expect(control).to_be_focused()
        assert control.bounding_box() == box

    tab.open(server.url, size=NARROW).run("Once", max_tokens=20, seed=3)
    twice(tab.button("More"))
    assert (tab.runs(), tab.tokens.count()) == (2, 40)
    tab.tokens.nth(2).click()
    twice(tab.alternatives.nth(3))
    assert (tab.runs(), tab.tokens.count()) == (3, 23)
    tab.go("Chat")
    tab.run("Once", max_tokens=20, seed=3)
    twice(tab.button("More"))
    assert (tab.runs(), tab.tokens.count()) == (2, 40)
    tab.go("Decide")
    twice(tab.field("remove").first)
    expect(tab.field("remove")).to_have_text(["Restore", "Remove"])
    tab.press("Decide")
    assert [question["type"] for question in tab.posted[-1]["questions"]] == ["choice"]
    tab.press("Restore")
    tab.press("Decide")
    assert tab.posted[-1]["questions"][0]["instructions"] == "Did they enjoy it?"


def test_the_models_words_stay_apart_from_a_scored_text(tab, server):
    text = "The cat sat"
    tab.open(server.url, "Score").run(text)
    tab.press("More")
    seed = int(tab.figure("Seed").inner_text())
    written = complete(server, text, max_tokens=128, seed=seed)["logprobs"]["token_logprobs"]
    expect(tab.figure("Total logprob")).to_have_text([total(scored(server, text)), total(written)])
    assert tab.blocks.first.text_content() == text
    expect(tab.view.get_by_role("listbox", name="The model goes on").locator(".token")).to_have_count(
        len(written)
    )


def test_each_stretch_names_its_own_seed_and_model(tab, server):
    tab.open(server.url).run("Once", max_tokens=3, seed=1)
    tab.fill(seed=2, text="Another prompt")
    tab.press("More")
    expect(tab.field("model").locator("option")).to_have_text(["base", "poet"])
    tab.field("model").select_option("poet")
    tab.press("More")
    expect(tab.figure("Seed")).to_have_text(["1", "2", "2"])
    expect(tab.part("summary").locator("h3")).to_have_text(
        ["Written by base, tokens 1 to 3", "Written by base, tokens 4 to 6", "Written by poet, tokens 7 to 9"]
    )
    by_poet = complete(server, tab.posted[-1]["prompt"], max_tokens=3, seed=2, model="poet")
    expect(tab.figure("Total logprob").last).to_have_text(total(by_poet["logprobs"]["token_logprobs"]))
    assert tab.text().startswith("Once")
    expect(tab.part("edited")).to_be_visible()


def test_a_step_that_is_stopped_or_refused_before_it_starts_leaves_the_run_as_it_was(tab, server):
    tab.open(server.url, "Score").run("The cat sat")
    before = state(tab)[:3]
    expect(tab.part("edited")).to_be_hidden()
    with server.paused():
        for begin in tab.button("More").click, lambda: tab.start("Another text"):
            begin()
            server.wait_for_requests(1)
            tab.press("Stop")
            expect(tab.error).to_contain_text("before the server answered")
            assert (state(tab)[:3], tab.runs()) == (before, 1)
            server.wait_for_requests(0)
    expect(tab.part("edited")).to_be_visible()

    tab.go("Generate")
    tab.run("Once", max_tokens=3, seed=1)
    before = state(tab)[:3]
    tab.fill(max_tokens=99_999, seed=2)
    tab.press("More")
    expect(tab.error).to_contain_text("maximum context length is 8192")
    assert (state(tab)[:3], tab.runs()) == (before, 1)
