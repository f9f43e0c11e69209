"""Decisions, and faults in a form as its user would put them."""

import pytest
from playwright.sync_api import expect


def shares(tab):
    widths = tab.view.locator(".bar").evaluate_all(
        "all => all.map(bar => bar.style.getPropertyValue('--share'))"
    )
    return [float(width.rstrip("%")) / 100 for width in widths]


def expected_shares(server, body):
    predicate, *others = server.ok("/v1/decisions", body)["answers"]
    options = [option["probability"] for answer in others for option in answer["probabilities"]]
    return [predicate["probability"], 1 - predicate["probability"], *options]


def test_a_decision_shows_each_labels_probability_and_what_it_was_about(tab, server):
    tab.open(server.url, "Decide").press("Add a question")
    tab.field("instructions").last.fill("How much?")
    tab.field("type").last.select_option("score")
    tab.field("labels").last.fill("low \n\nhigh, very high\n")
    tab.run("Some input")
    assert tab.posted[-1]["questions"][2]["levels"] == [{"label": "low"}, {"label": "high, very high"}]
    plain = expected_shares(server, tab.posted[-1])
    assert shares(tab) == pytest.approx(plain)
    expect(tab.view.locator(".bar-label")).to_have_text(
        ["Yes", "No", "Negative", "Neutral", "Positive", "low", "high, very high"]
    )
    expect(tab.part("answers")).to_contain_text("On average nearest to “low”")

    tab.field("debias").check()
    tab.press("Decide")
    assert shares(tab) == pytest.approx(expected_shares(server, tab.posted[0] | {"debias": True}))
    assert shares(tab) != pytest.approx(plain)
    tab.press("Back")
    expect(tab.field("debias")).not_to_be_checked()

    expect(tab.part("edited")).to_be_hidden()
    tab.fill(text="Other input")
    tab.reload()
    expect(tab.part("edited")).to_be_visible()
    expect(tab.view.locator("blockquote")).to_have_text("Some input")
    expect(tab.field("text")).to_have_value("Other input")
    assert shares(tab) == pytest.approx(plain)


def test_a_scale_and_a_fault_are_given_in_the_users_terms(tab, server):
    tab.open(server.url).run("Once", seed=1.5)
    assert tab.complaint() == "The seed must be a whole number, or empty."
    tab.go("Decide")
    tab.field("type").last.select_option("score")
    for labels, complaint in ("a\nb\na ", "“a” is there twice"), ("a, b", "one on each line"):
        tab.field("labels").last.fill(labels)
        tab.press("Decide")
        assert complaint in tab.complaint()
    assert tab.posted == []
    tab.field("labels").last.fill("1\n2\n3\n4\n5")
    tab.press("Decide")
    score = server.ok("/v1/decisions", tab.posted[-1])["answers"][1]["score"]
    expect(tab.part("answers")).to_contain_text(f"{score + 1:.2f} on a scale of 1 to 5")
