"""The body of /v1/decisions, and the prompts and labels that each question becomes."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from logitline.core.tokenizer import Tokenizer
from logitline.dialects.bodies.strict import Name, Strict
from logitline.errors import RequestError


class InputText(Strict, tag="input_text"):
    text: str


class OutputText(Strict, tag="output_text"):
    text: str


class InputJson(Strict, tag="input_json"):
    data: dict[str, Any] | list[dict[str, Any]]


Content = str | list[InputText | OutputText | InputJson]


class InputMessage(Strict, kw_only=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content
    type: Literal["message"] = "message"
    phase: Any = None


class Option(Strict):
    value: str | bool
    description: str = ""


class Level(Strict):
    label: str
    description: str = ""


class Asked(Strict, kw_only=True):
    instructions: Content
    name: str | None = None


class Predicate(Asked, kw_only=True, tag="predicate"):
    pass


class ChoiceQuestion(Asked, kw_only=True, tag="choice"):
    choices: Annotated[list[Option], Meta(min_length=2, max_length=255)]


class ScoreQuestion(Asked, kw_only=True, tag="score"):
    levels: Annotated[list[Level], Meta(min_length=2, max_length=255)]


Question = Predicate | ChoiceQuestion | ScoreQuestion


class DecisionBody(Strict, kw_only=True):
    input: str | Annotated[list[InputMessage], Meta(min_length=1)]
    questions: Annotated[list[Question], Meta(min_length=1, max_length=400)]
    debias: bool | None = None  # None leaves it to the config
    chat_template_kwargs: dict[str, Any] | None = None
    cache_salt: Name = ""
    sanitize_control_tokens: bool = True
    model: str | None = None
    lora_path: str | None = None


def label_texts(question: Question) -> list[str]:
    """What the model has to write for each answer."""
    if isinstance(question, Predicate):
        return ["Yes", "No"]
    if isinstance(question, ScoreQuestion):
        return [level.label for level in question.levels]
    booleans = {_json(option.value) for option in question.choices if isinstance(option.value, bool)}
    # Beside the boolean true, the text "true" is written in quotes.
    return [
        option.value
        if isinstance(option.value, str) and option.value not in booleans
        else _json(option.value)
        for option in question.choices
    ]


def conversation(source: str | list[InputMessage]) -> list[dict[str, str]]:
    if isinstance(source, str):
        return [{"role": "user", "content": source}]
    return [{"role": message.role, "content": _text(message.content)} for message in source]


class Wording:
    """A question as the model reads it, once for each order in which its options are shown.

    Debiased, the options are sorted, so that nothing is left of the client's order. They are then rotated,
    so that each stands in each place once.
    """

    def __init__(self, question: Question, debias: bool) -> None:
        texts = label_texts(question)
        places = range(len(texts))
        self.places = sorted(places, key=texts.__getitem__) if debias else places  # in the question
        self.labels = [texts[place] for place in self.places]
        self.orders = len(texts) if debias else 1
        self._instructions = _text(question.instructions)
        self._is_predicate = isinstance(question, Predicate)
        self._entries = self.labels
        if not isinstance(question, Predicate):
            options = question.choices if isinstance(question, ChoiceQuestion) else question.levels
            self._entries = [
                f"- {label}: {options[place].description}" if options[place].description else f"- {label}"
                for label, place in zip(self.labels, self.places, strict=True)
            ]

    def text(self, order: int = 0) -> str:
        entries = self._entries[order:] + self._entries[:order]
        if self._is_predicate:
            return f"{self._instructions}\nAnswer {' or '.join(entries)}."
        return "\n".join([self._instructions, *entries, "Answer with exactly one of these options."])


def question_prompt(
    tokenizer: Tokenizer, messages: list[dict[str, str]], asked: str, variables: dict[str, Any], marked: bool
) -> str:
    """The input comes first, so that all its questions share that prefix."""
    if not tokenizer.has_chat_template:
        if variables:
            raise RequestError("This model has no chat template.", param="chat_template_kwargs")
        text = "\n\n".join([*(message["content"] for message in messages), f"{asked}\nAnswer:"])
        return tokenizer.control.marked(text) if marked else text
    if messages[-1]["role"] == "user":
        messages, asked = messages[:-1], f"{messages[-1]['content']}\n\n{asked}"
    # A reasoning model would otherwise open its reply with a thought, not a label.
    variables = {"enable_thinking": False} | variables
    text = tokenizer.render_chat(
        [*messages, {"role": "user", "content": asked}], variables=variables, marked=marked
    )
    regions = tokenizer.regions
    return text + regions.format.answer_lead(regions.written(text)) if regions else text


def _text(content: Content) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(_json(part.data) if isinstance(part, InputJson) else part.text for part in content)


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
