"""The body of /v1/decisions, and the prompt and labels that each question becomes."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from logitline.core.tokenizer import Tokenizer
from logitline.dialects.sampling import Name, Strict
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


def question_prompt(
    tokenizer: Tokenizer, messages: list[dict[str, str]], question: Question, marked: bool
) -> str:
    """The input comes first, so that all its questions share that prefix."""
    asked = wording(question)
    if not tokenizer.has_chat_template:
        text = "\n\n".join([*(message["content"] for message in messages), f"{asked}\nAnswer:"])
        return tokenizer.control.marked(text) if marked else text
    if messages[-1]["role"] == "user":
        messages, asked = messages[:-1], f"{messages[-1]['content']}\n\n{asked}"
    try:
        # A reasoning model would otherwise open its reply with a thought, not a label.
        text = tokenizer.render_chat(
            [*messages, {"role": "user", "content": asked}],
            variables={"enable_thinking": False},
            marked=marked,
        )
    except RequestError as error:
        raise RequestError(error.message, param="input") from None
    regions = tokenizer.regions
    return text + regions.format.answer_lead(regions.written(text)) if regions else text


def wording(question: Question) -> str:
    instructions = _text(question.instructions)
    if isinstance(question, Predicate):
        return f"{instructions}\nAnswer Yes or No."
    options: Sequence[Option | Level] = (
        question.choices if isinstance(question, ChoiceQuestion) else question.levels
    )
    lines = (
        f"- {label}: {option.description}" if option.description else f"- {label}"
        for label, option in zip(label_texts(question), options, strict=True)
    )
    return "\n".join([instructions, *lines, "Answer with exactly one of these options."])


def _text(content: Content) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(_json(part.data) if isinstance(part, InputJson) else part.text for part in content)


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
