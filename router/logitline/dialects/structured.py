"""How the OpenAI routes ask for structured output."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta

from logitline.dialects.idle import STRUCTURED_OUTPUTS, Idle
from logitline.dialects.sampling import Grammar, Strict, one_grammar
from logitline.errors import RequestError

_Choices = Annotated[list[str], Meta(min_length=1)]


class NamedSchema(Strict, kw_only=True):
    schema: dict[str, Any]
    name: str = ""
    description: str = ""
    strict: bool = True  # the schema is always enforced


class TextFormat(Strict, tag="text"):
    pass


class JsonObjectFormat(Strict, tag="json_object"):
    pass


class JsonSchemaFormat(Strict, tag="json_schema"):
    json_schema: NamedSchema


class RegexFormat(Strict, tag="regex"):
    regex: str


class ChoiceFormat(Strict, tag="choice"):
    choice: _Choices


ResponseFormat = TextFormat | JsonObjectFormat | JsonSchemaFormat | RegexFormat | ChoiceFormat


class StructuredOutputs(Strict, kw_only=True):
    """vLLM's spelling."""

    idle: ClassVar[Idle] = STRUCTURED_OUTPUTS

    json: dict[str, Any] | str | None = None
    regex: str | None = None
    choice: _Choices | None = None


def requested_grammar(form: ResponseFormat | None, outputs: StructuredOutputs | None) -> Grammar | None:
    if outputs is not None:
        if not isinstance(form, TextFormat | None):
            raise RequestError("This cannot be combined with `response_format`.", param="structured_outputs")
        return one_grammar("structured_outputs", outputs.json, outputs.regex, outputs.choice)
    match form:
        case JsonObjectFormat():
            return one_grammar("response_format", schema={"type": "object"})
        case JsonSchemaFormat():
            return one_grammar("response_format", schema=form.json_schema.schema)
        case RegexFormat():
            return one_grammar("response_format", regex=form.regex)
        case ChoiceFormat():
            return one_grammar("response_format", choices=form.choice)
    return None
