"""POST /v1/decisions and Engine.decide: predicates, choices and graded scores over one input."""

import math
from collections.abc import Iterator
from statistics import fmean

from msgspec import Struct

from logitline.core import Service
from logitline.core.labels import Label, LabelSet, check_answered, softmax, without_extensions
from logitline.core.questions import QuestionEncoder
from logitline.core.request import Delta, Fields
from logitline.core.serving import Serving
from logitline.core.stems import Stems
from logitline.core.validate import check_limit
from logitline.dialects.blocks.responses import ResponseUsage, response_usage
from logitline.dialects.call import Call
from logitline.dialects.fields.messages import characters
from logitline.dialects.labels.decisions_body import (
    ChoiceQuestion,
    DecisionBody,
    Predicate,
    Question,
    Wording,
    conversation,
    question_prompt,
)
from logitline.dialects.replies.deferred import listed
from logitline.errors import RequestError
from logitline.limits import Limits

_FIELDS = {"prompt": "input", "messages": "input"} | dict.fromkeys(
    ("n", "ids", "logprobs", "prompt_logprobs"), "questions"
)


class OptionProbability(Struct):
    value: str | bool
    probability: float


class LevelProbability(Struct):
    value: int
    label: str
    probability: float


class Answered(Struct):
    name: str | None
    label_mass: float  # how much of the model's probability fell on the labels at all


class PredicateAnswer(Answered, tag="predicate"):
    probability: float


class ChoiceAnswer(Answered, tag="choice"):
    choice: str | bool
    confidence: float
    probabilities: list[OptionProbability]


class ScoreAnswer(Answered, tag="score"):
    score: float
    confidence: float
    probabilities: list[LevelProbability]


Answer = PredicateAnswer | ChoiceAnswer | ScoreAnswer


class Decision(Struct):
    answers: list[Answer]
    model: str
    usage: ResponseUsage
    system_fingerprint: str
    weight_version: str
    debias: bool


class _Posed(Struct):
    question: Question
    wording: Wording
    label_set: LabelSet  # in the order of the wording's labels


class DecisionCall(Call):
    schema = DecisionBody
    reply_schema = Decision
    multiplies_body = True

    def __init__(self, service: Service, body: DecisionBody) -> None:
        self._model, adapter = service.models.choose(body.model, body.lora_path)
        self._debias = service.config.debias if body.debias is None else body.debias
        limits, variables = service.config.limits, body.chat_template_kwargs or {}
        wordings = [Wording(question, self._debias) for question in body.questions]
        if self._debias:
            _check_orders(wordings, limits)
        marked, messages = body.sanitize_control_tokens, conversation(body.input)
        common = sum(characters([message["content"]]) for message in messages) + characters(variables)
        encoder = QuestionEncoder(service, marked=marked)
        space = "" if service.tokenizer.has_chat_template else " "  # after "Answer:"
        self._questions: list[_Posed] = []
        items, sequences, stems = [], 0, Stems()
        for question, wording in zip(body.questions, wordings, strict=True):
            service.check_characters(common + len(wording.text()))
            for order in range(wording.orders):
                text = question_prompt(service.tokenizer, messages, wording.text(order), variables, marked)
                prompt = stems.share(encoder.prompt(text))
                if order == 0:  # all orders end alike, so their labels have the same ids
                    labels = encoder.labels(text, [space + label for label in wording.labels])
                    _check_labels(wording, labels)
                    label_set = LabelSet(labels, body.cache_salt, adapter)
                    sequences += wording.orders * label_set.sequences
                    check_limit(sequences, limits, "max_sequences", "debias" if self._debias else "questions")
                    self._questions.append(_Posed(question, wording, label_set))
                items += label_set.items(prompt)
        self.request = service.make_request(items, _FIELDS)

    @staticmethod
    def fields(body: DecisionBody) -> Fields:
        return _FIELDS

    def reply(self, deltas: list[Delta], serving: Serving) -> Decision:
        check_answered(deltas)
        results = iter(deltas)

        most = max(len(posed.label_set.labels) * posed.wording.orders for posed in self._questions)
        answers = listed(
            len(self._questions),
            4 * most,
            lambda some: [_answer(self._questions[at], results) for at in some],
        )
        usage = response_usage(serving)
        return Decision(
            answers, self._model, usage, serving.fingerprint, serving.weight_version, self._debias
        )


def _check_orders(wordings: list[Wording], limits: Limits) -> None:
    """Debiasing asks no more than a client could, by sending a prompt for each order."""
    check_limit(sum(wording.orders for wording in wordings), limits, "max_prompts", "debias")
    length = sum(wording.orders * len(wording.text()) for wording in wordings)
    check_limit(length, limits, "max_body_bytes", "debias")


def _check_labels(wording: Wording, labels: list[Label]) -> None:
    if not all(wording.labels) or not all(labels) or len(set(labels)) < len(labels):
        raise RequestError("The options of a question must differ and must not be empty.", param="questions")


def _answer(posed: _Posed, results: Iterator[Delta]) -> Answer:
    question, wording, label_set = posed.question, posed.wording, posed.label_set
    orders = [
        without_extensions(label_set.labels, label_set.logprobs(results)) for _ in range(wording.orders)
    ]
    mass = fmean(min(math.fsum(map(math.exp, logprobs)), 1.0) for logprobs in orders)
    # What a place adds to a logit is in every label's mean once, and so cancels.
    shares = softmax([fmean(logprobs) for logprobs in zip(*orders, strict=True)])
    confidence = max(shares)
    best = wording.places[shares.index(confidence)]  # the wording's order settles a tie
    probabilities = [share for _, share in sorted(zip(wording.places, shares, strict=True))]
    if isinstance(question, Predicate):
        return PredicateAnswer(question.name, mass, probabilities[0])
    if isinstance(question, ChoiceQuestion):
        options = [
            OptionProbability(o.value, p) for o, p in zip(question.choices, probabilities, strict=True)
        ]
        return ChoiceAnswer(question.name, mass, options[best].value, confidence, options)
    levels = [
        LevelProbability(value, level.label, probabilities[value])
        for value, level in enumerate(question.levels)
    ]
    score = math.fsum(level.value * level.probability for level in levels)
    return ScoreAnswer(question.name, mass, score, confidence, levels)
