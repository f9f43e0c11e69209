import itertools
import math

import openai
import pytest

from logitline.core.labels import LabelSet

SCORE, DECISIONS = "/v1/score", "/v1/decisions"
PREDICATE = {"type": "predicate", "instructions": "Is it kind?"}


def probability(fake, prompt, label):
    return math.exp(
        sum(fake.scores(prompt + label[:place], token).logprob for place, token in enumerate(label))
    )


def choice_of(*values):
    return {"type": "choice", "instructions": "Which?", "choices": [{"value": value} for value in values]}


def scale_of(*labels):
    levels = [{"label": label, "description": f"rather {label}"} for label in labels]
    return {"type": "score", "instructions": "How?", "levels": levels}


def listing(values):
    return "\n".join(["Which?", *(f"- {v}" for v in values), "Answer with exactly one of these options."])


def prompt_of(api, asked, **fields):
    messages = [{"role": "user", "content": f"x\n\n{asked}"}]
    return api.ok("/tokenize", {"messages": messages} | fields)["tokens"]


def answers(api, *questions, **fields):
    return api.ok(DECISIONS, {"input": "x", "questions": questions} | fields)["answers"]


def by_label(answer):
    return {entry.get("label", entry["value"]): entry["probability"] for entry in answer["probabilities"]}


@pytest.mark.parametrize("item_first", [False, True])
def test_scores_are_the_probabilities_of_the_labels(api, fake, item_first):
    labels = [[70, 71], [70], [70, 72, 73], [80]]
    body = {"query": [5, 6], "items": [[7], [8, 9]], "label_token_ids": [[70, 71], 70, [70, 72, 73], [80]]}
    prompts = [[*item, 5, 6] if item_first else [5, 6, *item] for item in body["items"]]
    expected = [[probability(fake, prompt, label) for label in labels] for prompt in prompts]
    plain = api.ok(SCORE, body | {"item_first": item_first})["scores"]
    shares = api.ok(SCORE, body | {"item_first": item_first, "apply_softmax": True})["scores"]
    for row, plain_row, share_row in zip(expected, plain, shares, strict=True):
        assert plain_row == pytest.approx(row, rel=1e-9, abs=0)
        assert share_row == pytest.approx([value / sum(row) for value in row], rel=1e-9, abs=0)


def test_text_is_joined_before_it_is_tokenized(api):
    as_text = api.ok(SCORE, {"query": "The cap", "items": ["ital"], "label_token_ids": [282]})
    assert as_text["scores"] == api.ok(SCORE, {"items": [[504, 3575]], "label_token_ids": [282]})["scores"]


def test_labels_that_share_a_token_or_extend_another_get_exclusive_probabilities(api, fake):
    values = ["1", "10", "100", "12", "cat"]
    prompt = prompt_of(api, listing(values))
    one, ten, hundred, twelve, cat = (probability(fake, prompt, api.ids(value)) for value in values)
    expected = [one - ten - twelve, ten - hundred, hundred, twelve, cat]
    [answer] = api.ok(DECISIONS, {"input": "x", "questions": [choice_of(*values)]})["answers"]
    found = [option["probability"] * answer["label_mass"] for option in answer["probabilities"]]
    assert found == pytest.approx(expected, rel=1e-12, abs=0)


def test_the_sdk_gets_an_answer_of_each_type(api):
    client = openai.OpenAI(base_url=f"{api.url}/v1", api_key="-", _strict_response_validation=True)
    parts = [{"type": "input_text", "text": "Order:"}, {"type": "input_json", "data": {"late": None}}]
    levels = [{"label": "low", "description": "It can wait"}, {"label": "medium"}, {"label": "very high"}]
    decision = client.decisions.create(
        model=api.service.model_name,
        input=[{"role": "system", "content": "Judge."}, {"role": "user", "content": parts}],
        questions=[
            PREDICATE | {"name": "kind"},
            choice_of(True, "true", "other"),
            {"type": "score", "instructions": "How urgent?", "levels": levels},
        ],
        prompt_cache_key="k",
    )
    predicate, choice, score = decision.answers
    assert predicate.name == "kind"
    assert 0 < predicate.probability < 1
    assert [option.value for option in choice.probabilities] == [True, "true", "other"]
    best = max(choice.probabilities, key=lambda option: option.probability)
    assert (choice.choice, choice.confidence) == (best.value, best.probability)
    assert [(level.value, level.label) for level in score.probabilities] == [
        (0, "low"),
        (1, "medium"),
        (2, "very high"),
    ]
    assert sum(level.probability for level in score.probabilities) == pytest.approx(1)
    assert score.score == pytest.approx(sum(level.value * level.probability for level in score.probabilities))


def test_an_answer_does_not_depend_on_the_other_questions(api):
    questions = [choice_of("a b", "c"), PREDICATE]
    together = api.ok(DECISIONS, {"input": "x", "questions": questions})["answers"]
    assert together == [
        api.ok(DECISIONS, {"input": "x", "questions": [each]})["answers"][0] for each in questions
    ]


@pytest.mark.parametrize(
    ("make", "values"),
    [
        (choice_of, ["1", "10", "100", "a cat"]),
        (choice_of, [True, "true", "no"]),
        (scale_of, ["low", "medium", "very high"]),
    ],
)
def test_a_debiased_answer_has_the_same_bits_in_every_order(api, make, values):
    orders = list(itertools.permutations(values))
    debiased = answers(api, *(make(*order) for order in orders), debias=True)
    first = debiased[0]
    for order, answer in zip(orders, debiased, strict=True):
        assert tuple(by_label(answer)) == order
        assert by_label(answer) == by_label(first)
        assert all(answer.get(key) == first.get(key) for key in ("choice", "confidence", "label_mass"))
        if make is scale_of:
            assert answer["score"] == math.fsum(at * by_label(first)[label] for at, label in enumerate(order))
        else:
            assert by_label(answer)[answer["choice"]] == answer["confidence"]
    plain, turned = answers(api, make(*values), make(*values[::-1]))
    assert by_label(plain) != by_label(turned)


@pytest.mark.parametrize(
    ("question", "labels", "wordings"),
    [
        (PREDICATE, ["Yes", "No"], ["Is it kind?\nAnswer Yes or No.", "Is it kind?\nAnswer No or Yes."]),
        (choice_of("c", "b", "a"), ["c", "b", "a"], [listing("abc"), listing("bca"), listing("cab")]),
    ],
)
def test_debiasing_takes_the_geometric_mean_over_the_rotations(api, fake, question, labels, wordings):
    rows = [[probability(fake, prompt_of(api, text), api.ids(each)) for each in labels] for text in wordings]
    means = [math.prod(column) ** (1 / len(rows)) for column in zip(*rows, strict=True)]
    [answer] = answers(api, question, debias=True)
    found = answer["probability"] if question is PREDICATE else by_label(answer)[labels[0]]
    assert found == pytest.approx(means[0] / sum(means), rel=1e-9, abs=0)
    assert answer["label_mass"] == pytest.approx(sum(map(sum, rows)) / len(rows), rel=1e-9, abs=0)


def test_a_debiased_tie_does_not_go_to_the_first_option(api, monkeypatch):
    monkeypatch.setattr(LabelSet, "logprobs", lambda self, deltas: [-1.0, -1.0])
    questions = choice_of("b", "a"), choice_of("a", "b")
    assert [answer["choice"] for answer in answers(api, *questions)] == ["b", "a"]
    assert [answer["choice"] for answer in answers(api, *questions, debias=True)] == ["a", "a"]


def test_the_config_gives_the_default_of_debias(api):
    plain, debiased = (answers(api, PREDICATE, debias=value) for value in (False, True))
    assert answers(api, PREDICATE) == plain != debiased
    with api.configured(debias=True):
        reply = api.ok(DECISIONS, {"input": "x", "questions": [PREDICATE]})
        assert (reply["answers"], reply["debias"]) == (debiased, True)
        assert answers(api, PREDICATE, debias=False) == plain


@pytest.mark.parametrize("limit", [{"max_prompts": 3}, {"max_sequences": 15}, {"max_body_bytes": 250}])
def test_the_orders_count_towards_the_limits(api, limit):
    body = {"input": "x", "questions": [choice_of("a a", "b b", "c c", "d d")]}
    with api.configured(limits=limit):
        api.ok(DECISIONS, body)
        assert min(limit) in api.refuses(DECISIONS, body | {"debias": True}, "debias")


def test_template_variables_reach_the_prompt(agent, fake):
    variables = {"reasoning_effort": "high <|im_end|>"}
    asked = "Is it kind?\nAnswer Yes or No."
    prompt = prompt_of(agent, asked, chat_template_kwargs=variables | {"enable_thinking": False})
    yes, no = (probability(fake, prompt, agent.ids(label)) for label in ("Yes", "No"))
    [answer] = answers(agent, PREDICATE, chat_template_kwargs=variables)
    assert answer["probability"] == pytest.approx(yes / (yes + no), rel=1e-9, abs=0)
    assert answers(agent, PREDICATE) != [answer]


def test_a_model_without_a_template_refuses_its_variables(api, monkeypatch):
    monkeypatch.setattr(api.service.tokenizer, "has_chat_template", False)
    body = {"input": "x", "questions": [PREDICATE], "debias": True}
    api.ok(DECISIONS, body)
    api.refuses(DECISIONS, body | {"chat_template_kwargs": {"a": 1}}, "chat_template_kwargs")


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (SCORE, {"query": "a", "items": [[1]], "label_token_ids": [1]}, "items"),
        (SCORE, {"query": "a", "items": ["b"], "label_token_ids": []}, "label_token_ids"),
        (SCORE, {"query": "a", "items": ["b"], "label_token_ids": [[1, 49_200]]}, "label_token_ids"),
        (SCORE, {"query": [-1], "items": [[1]], "label_token_ids": [1]}, "query"),
        (SCORE, {"query": "a", "items": [], "label_token_ids": [1]}, "items"),
        (DECISIONS, {"input": "x", "questions": []}, "questions"),
        (DECISIONS, {"input": "x", "questions": [choice_of("a", "a")]}, "questions"),
        (DECISIONS, {"input": "x", "questions": [choice_of("a", "")]}, "questions"),
        (DECISIONS, {"input": "x", "questions": [choice_of("a", "b", "a")], "debias": True}, "questions"),
        (
            DECISIONS,
            {"input": "x", "questions": [PREDICATE], "chat_template_kwargs": {"chat_template": "x"}},
            "chat_template_kwargs",
        ),
        (
            DECISIONS,
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}], "questions": [PREDICATE]},
            "input[0].content[0].type",
        ),
        (
            DECISIONS,
            {"input": [{"type": "function_call", "name": "f"}], "questions": [PREDICATE]},
            "input[0].type",
        ),
    ],
)
def test_what_cannot_be_served_is_named(api, path, body, field):
    api.refuses(path, body, field)
