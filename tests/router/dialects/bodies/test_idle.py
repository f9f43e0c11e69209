"""A peer's field passes at the value that asks for nothing, and at no other."""

import json
from typing import Any, ClassVar

import pytest

from logitline.dialects.bodies.decoding import decode
from logitline.dialects.bodies.strict import Strict
from logitline.errors import RequestError
from logitline.limits import Limits
from tests.support.api import CHAT, COMPLETIONS, HELLO

DRAW = {"sampling_seed": 1, "max_new_tokens": 3}


class Picture(Strict, tag="picture"):
    idle: ClassVar = {"detail": ("auto",)}


class Use(Strict, tag="use"):
    input: dict[str, Any]


class Base(Strict):
    idle: ClassVar = {"level": (0, "low"), "own": (1,)}


class Body(Base, kw_only=True):
    idle: ClassVar = {"extra": ([],)}

    own: int = 0
    store: bool = False
    input: str | list[Picture | Use] = ""
    parameters: dict[str, Any] | None = None


def read(**fields):
    return decode(json.dumps(fields).encode(), Body, Limits())


def test_tables_are_inherited_and_never_hide_a_declared_field():
    assert read(level="low", extra=[], user="u", own=1, store=True) == Body(own=1, store=True)


def test_a_table_applies_at_any_depth_to_its_own_struct():
    assert read(input=[{"type": "picture", "detail": "auto"}]).input == [Picture()]
    for part, field in [
        ({"type": "picture", "detail": "high"}, "detail"),
        ({"type": "picture", "user": "u"}, "user"),
        ({"type": "use", "input": {}, "detail": "auto"}, "detail"),
    ]:
        with pytest.raises(RequestError) as caught:
            read(input=[part])
        assert caught.value.param == f"input[0].{field}"


def test_a_clients_own_json_keeps_its_nulls():
    body = read(parameters={"default": None}, input=[{"type": "use", "input": {"a": None}, "id": None}])
    assert (body.parameters, body.input) == ({"default": None}, [Use({"a": None})])


@pytest.mark.parametrize(("path", "body"), [(COMPLETIONS, {"prompt": "a"}), (CHAT, {"messages": HELLO})])
def test_idle_fields_change_nothing_on_the_openai_routes(api, path, body):
    idle = {"priority": 0, "modalities": ["text"], "return_routed_experts": False, "vllm_xargs": {}}
    idle |= {"suffix": "", "session_id": "s", "stream_options": {"include_internal_content": False}}
    body = body | {"seed": 1, "max_tokens": 3, "n": 2}
    assert api.ok(path, body | idle | {"best_of": 1})["choices"] == api.ok(path, body)["choices"]
    assert "only as 0" in api.refuses(path, body | {"priority": 1}, "priority")
    api.refuses(path, body | {"modalities": ["text", "audio"]}, "modalities")


def test_idle_fields_of_generate_may_be_given_for_each_prompt(api):
    body = {"text": ["a", "b"], "sampling_params": [DRAW, DRAW]}
    idle = {"image_data": [[], None], "return_hidden_states": [False, False], "lora_path": [None, None]}
    idle["sampling_params"] = [DRAW | {"stop_regex": []}, DRAW | {"stream_interval": 4}]
    texts = [[each["text"] for each in api.ok("/generate", fields)] for fields in (body, body | idle)]
    assert texts[0] == texts[1]
    api.refuses("/generate", body | {"image_data": [[], ["cat.png"]]}, "image_data")
    api.refuses("/generate", body | {"return_hidden_states": [False, True]}, "return_hidden_states")
    body["sampling_params"][1] = {"stop_regex": "a"}
    api.refuses("/generate", body, "sampling_params[1].stop_regex")


def test_a_score_takes_only_the_temperature_that_changes_nothing(api):
    body = {"items": ["a"], "label_token_ids": [5]}
    assert api.ok("/v1/score", body | {"temperature": 1.0})["scores"] == api.ok("/v1/score", body)["scores"]
    api.refuses("/v1/score", body | {"temperature": 0.5}, "temperature")
