import json
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from ipaddress import IPv6Interface
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import pydantic
import pytest
from pydantic import BaseModel, Field, TypeAdapter
from tokenizers import Tokenizer

from logitline_worker.sampling.grammars.schemas import servable
from tests.support.tiny_model import END_ID
from tests.support.worker import make_worker, request, run

Colour = Enum("Colour", {name: name for name in ("red", "green", "blue")})


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(BaseModel):
    kind: Literal["branch"] = "branch"
    child: Annotated["Leaf | Branch", Field(discriminator="kind")]


class Cat(BaseModel):
    purrs: bool


class Dog(BaseModel):
    barks: bool


@pytest.fixture(scope="module")
def replies(tiny):
    worker, tokenizer = make_worker(tiny), Tokenizer.from_file(str(tiny / "tokenizer.json"))
    # Random weights would seldom close a string or an object.
    bias = tuple((tokenizer.token_to_id(closer), 4) for closer in '"}]')

    def replies(schema):
        rules = {"grammar_kind": "json_schema", "grammar": json.dumps(schema), "stop_ids": (END_ID,)}
        found = run(worker, [request([1], 400, seed=seed, bias=bias, **rules) for seed in range(6)])
        return [tokenizer.decode(each.tokens) if each.reason == "stop" else each.end for each in found]

    return replies


@pytest.mark.parametrize(
    "shape",
    [
        Path,
        bytes,
        pydantic.SecretStr,
        pydantic.UUID4,
        pydantic.Base64Bytes,
        pydantic.IPvAnyAddress,
        IPv6Interface,
        Annotated[Fraction, pydantic.WithJsonSchema({"type": "string", "format": "fraction"})],
        dict[Literal["a", "b"], bool],
        dict[Colour, Path],
        dict[UUID, bool],
        dict[Annotated[str, Field(min_length=2, max_length=3)], bool],
        Annotated[Leaf | Branch, Field(discriminator="kind")],
    ],
    ids=lambda shape: str(shape)[:50],
)
def test_pydantic_accepts_what_its_schema_gives(replies, shape):
    adapter = TypeAdapter(shape)
    texts = replies(adapter.json_schema())
    assert len({repr(adapter.validate_json(text)) for text in texts}) > 1 or shape is pydantic.SecretStr


@pytest.mark.parametrize("item", [Colour, bool, Literal[tuple("abcdefgh")]])
def test_a_set_of_few_values_has_no_duplicates(replies, item):
    adapter = TypeAdapter(Annotated[set[item], Field(min_length=2)])
    for text in replies(adapter.json_schema()):
        assert len(adapter.validate_json(text)) == len(json.loads(text))


def test_a_value_never_matches_two_branches_of_one_of(replies):
    texts = replies({"oneOf": [Cat.model_json_schema(), Dog.model_json_schema()]})
    assert {tuple(json.loads(text)) for text in texts} == {("purrs",), ("barks",)}


def test_a_decimal_whose_string_looks_ahead_is_a_number(replies):
    text = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}
    number = {"type": "number", "minimum": 1, "maximum": 2, "multipleOf": 0.25}
    assert all(1 <= Decimal(reply) <= 2 for reply in replies({"anyOf": [number, text]}))


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (TypeAdapter(set[str]).json_schema(), ["`uniqueItems`", "use a list"]),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, ["`oneOf`", "Use `anyOf`"]),
        ({"oneOf": [Cat.model_json_schema(), {"type": "object"}]}, ["`oneOf`", "Use `anyOf`"]),
        ({"type": "string", "format": "zoneinfo"}, ["zoneinfo", "`pattern`"]),
        ({"type": "string", "pattern": "^(?!a)"}, ["without look-around"]),
        ({"propertyNames": {"format": "regex"}}, ["`propertyNames`", "`properties`"]),
        ({"not": {"const": 1}}, ['"not"', "Leave these keywords out"]),
    ],
)
def test_a_refusal_names_the_keyword_and_a_way_on(replies, schema, words):
    refusal = replies(schema)[0]
    assert refusal.code == "grammar" and all(word in refusal.text for word in words)


def test_data_that_looks_like_a_schema_is_left_alone():
    schema = {"properties": {"format": {"const": {"format": "path", "uniqueItems": False}}}}
    assert servable(schema) == schema
