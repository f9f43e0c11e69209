"""How a request asks for structured output."""

import re
from operator import attrgetter
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta

from logitline.core.formats import Grammar
from logitline.dialects.bodies.idle import STRUCTURED_OUTPUTS, Idle
from logitline.dialects.bodies.strict import Strict
from logitline.dialects.fields.sampling import Sampling
from logitline.errors import RequestError
from logitline_protocol.lines import GrammarKind
from logitline_protocol.shared import shared

_Choices = Annotated[list[str], Meta(min_length=1)]
_ANY_OBJECT = {"type": "object"}
_EBNF_RULE = re.compile(r"^[ \t]*+[\w-]++\s*+::=", re.MULTILINE)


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
    grammar: str = ""
    json_object: bool = False


class StructuredSampling(Sampling, kw_only=True):
    """The fields that can give a grammar. An empty text or list gives none."""

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    # vLLM's older spelling
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str = ""
    guided_choice: list[str] | None = None
    guided_grammar: str = ""
    # SGLang's
    json_schema: str = ""
    regex: str = ""
    ebnf: str = ""


# Which argument of `one_grammar` each is.
_SHORTHANDS = {
    "guided_json": "schema",
    "guided_regex": "regex",
    "guided_choice": "choices",
    "guided_grammar": "rules",
    "json_schema": "schema",
    "regex": "regex",
    "ebnf": "rules",
}
_FIELDS = ("response_format", "structured_outputs", *_SHORTHANDS)
_values = attrgetter(*_FIELDS)
_NOTHING_GIVEN = _values(StructuredSampling())


def grammar_fields(body: StructuredSampling) -> list[str]:
    """Those that ask for a grammar."""
    if (values := _values(body)) == _NOTHING_GIVEN:
        return []
    absent: tuple[object, ...] = (None, "", [], TextFormat(), StructuredOutputs())
    return [name for name, value in zip(_FIELDS, values, strict=True) if value not in absent]


def requested_grammar(body: StructuredSampling) -> Grammar | None:
    if not (given := grammar_fields(body)):
        return None
    field, value = given[-1], getattr(body, given[-1])
    if len(given) > 1:
        raise RequestError(f"This cannot be combined with `{given[0]}`.", param=field)
    if field in _SHORTHANDS:
        return one_grammar(field, **{_SHORTHANDS[field]: value})
    return _of_outputs(value) if isinstance(value, StructuredOutputs) else _of_format(value)


def one_grammar(
    field: str,
    schema: dict[str, Any] | str | None = None,
    regex: str | None = None,
    choices: list[str] | None = None,
    rules: str | None = None,
) -> Grammar | None:
    """`rules` are in EBNF or Lark."""
    given: dict[GrammarKind, object] = {"json_schema": schema, "regex": regex, "choice": choices}
    if rules:
        given["ebnf" if _EBNF_RULE.search(rules) else "lark"] = rules
    grammars = [(kind, shared(_json_text(source))) for kind, source in given.items() if source is not None]
    if len(grammars) > 1:
        raise RequestError(
            "Give only one of a JSON schema, a regex, a list of choices and a grammar.", param=field
        )
    return grammars[0] if grammars else None


def _json_text(value: object) -> str:
    """A text stays as it is: clients send a schema both as an object and as JSON text."""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _of_outputs(outputs: StructuredOutputs) -> Grammar | None:
    field, schema = "structured_outputs", None if outputs.json == "" else outputs.json
    if outputs.json_object:
        if schema is not None:
            raise RequestError("Give only one of `json` and `json_object`.", param=field)
        schema = _ANY_OBJECT
    return one_grammar(field, schema, outputs.regex, outputs.choice, outputs.grammar)


def _of_format(form: ResponseFormat) -> Grammar | None:
    match form:
        case JsonObjectFormat():
            return one_grammar("response_format", schema=_ANY_OBJECT)
        case JsonSchemaFormat():
            return one_grammar("response_format", schema=form.json_schema.schema)
        case RegexFormat():
            return one_grammar("response_format", regex=form.regex)
        case ChoiceFormat():
            return one_grammar("response_format", choices=form.choice)
    return None
