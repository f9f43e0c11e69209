"""POST /v1/decisions and Engine.decide: predicates, choices and graded scores over one input."""

import math

from msgspec import Struct

from logitline.core import Service
from logitline.core.labels import Label, LabelSet, check_answered, softmax, without_extensions
from logitline.core.questions import QuestionEncoder
from logitline.core.request import Delta, Fields
from logitline.core.serving import Serving
from logitline.core.stems import Stems
from logitline.core.validate import check_limit
from logitline.dialects.call import Call
from logitline.dialects.decisions_body import (
    ChoiceQuestion,
    DecisionBody,
    Predicate,
    Question,
    conversation,
    label_texts,
    question_prompt,
    wording,
)
from logitline.dialects.messages import characters
from logitline.dialects.parts import listed
from logitline.dialects.responses import ResponseUsage, response_usage
from logitline.errors import RequestError

_FIELDS = {"prompt": "input"} | dict.fromkeys(("n", "ids", "logprobs", "prompt_logprobs"), "questions")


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


class DecisionCall(Call):
    schema = DecisionBody
    reply_schema = Decision
    multiplies_body = True

    def __init__(self, service: Service, body: DecisionBody) -> None:
        self._model, adapter = service.models.choose(body.model, body.lora_path)
        marked, messages = body.sanitize_control_tokens, conversation(body.input)
        input_characters = sum(characters([message["content"]]) for message in messages)
        encoder = QuestionEncoder(service, marked=marked)
        space = "" if service.tokenizer.has_chat_template else " "  # after "Answer:"
        self._questions: list[tuple[Question, LabelSet]] = []
        items, sequences, stems = [], 0, Stems()
        for question in body.questions:
            service.check_characters(input_characters + len(wording(question)))
            text = question_prompt(service.tokenizer, messages, question, marked)
            prompt = stems.share(encoder.prompt(text))
            labels = encoder.labels(text, [space + label for label in label_texts(question)])
            _check_labels(question, labels)
            label_set = LabelSet(labels, body.cache_salt, adapter)
            sequences += label_set.sequences
            check_limit(sequences, service.config.limits, "max_sequences", "questions")
            self._questions.append((question, label_set))
            items += label_set.items(prompt)
        self.request = service.make_request(items, _FIELDS)

    @staticmethod
    def fields(body: DecisionBody) -> Fields:
        return _FIELDS

    def reply(self, deltas: list[Delta], serving: Serving) -> Decision:
        check_answered(deltas)
        results = iter(deltas)

        def answer(question: Question, asked: LabelSet) -> Answer:
            return _answer(question, without_extensions(asked.labels, asked.logprobs(results)))

        most = max(len(asked.labels) for _, asked in self._questions)
        answers = listed(
            len(self._questions), 4 * most, lambda some: [answer(*self._questions[at]) for at in some]
        )
        usage = response_usage(serving)
        return Decision(answers, self._model, usage, serving.fingerprint, serving.weight_version)


def _check_labels(question: Question, labels: list[Label]) -> None:
    if not all(label_texts(question)) or not all(labels) or len(set(labels)) < len(labels):
        raise RequestError("The options of a question must differ and must not be empty.", param="questions")


def _answer(question: Question, logprobs: list[float]) -> Answer:
    mass = min(math.fsum(map(math.exp, logprobs)), 1.0)
    probabilities = softmax(logprobs)
    confidence = max(probabilities)
    if isinstance(question, Predicate):
        return PredicateAnswer(question.name, mass, probabilities[0])
    if isinstance(question, ChoiceQuestion):
        options = [
            OptionProbability(o.value, p) for o, p in zip(question.choices, probabilities, strict=True)
        ]
        return ChoiceAnswer(
            question.name, mass, options[probabilities.index(confidence)].value, confidence, options
        )
    levels = [
        LevelProbability(value, level.label, probabilities[value])
        for value, level in enumerate(question.levels)
    ]
    score = math.fsum(level.value * level.probability for level in levels)
    return ScoreAnswer(question.name, mass, score, confidence, levels)
