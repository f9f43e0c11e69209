import math

import openai
import pytest

from logitline.dialects.decisions_body import ChoiceQuestion, Option, question_prompt

SCORE, DECISIONS = "/v1/score", "/v1/decisions"
PREDICATE = {"type": "predicate", "instructions": "Is it kind?"}


def probability(fake, prompt, label):
    return math.exp(
        sum(fake.scores(prompt + label[:place], token).logprob for place, token in enumerate(label))
    )


def choice_of(*values):
    return {"type": "choice", "instructions": "Which?", "choices": [{"value": value} for value in values]}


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
    question = ChoiceQuestion(instructions="Which?", choices=[Option(value) for value in values])
    prompt = api.ids(
        question_prompt(api.service.tokenizer, [{"role": "user", "content": "x"}], question, False)
    )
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
