"""Decode a JSON body into a schema, or say which field is wrong."""

import codecs
import json
import math
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from logitline.dialects.bodies.scanning import count_numbers, id_arrays
from logitline.dialects.bodies.strict import drop_idle
from logitline.errors import RequestError
from logitline.limits import Limits

Schema = TypeVar("Schema")

# These hold the client's own JSON, in which null is a value. So does `input`, if it is an object.
_OPAQUE = frozenset(
    {"arguments", "chat_template_kwargs", "custom_params", "data", "guided_json"}
    | {"input_schema", "json", "parameters", "schema"}
)
_PROMPT_FIELDS = frozenset({"prompt", "input_ids", "token_ids", "query", "items"})
_FEW_NUMBERS = 16_384  # with more, prompts are read into arrays
_SEARCHED_BYTES = 2**21  # a larger body is refused quickly instead, with the offset of the fault
_PLACE = re.compile(r" - at (?:`key` in )?`\$\.?([^`]*)`$")
_FIELD = re.compile(r"Object (?:contains unknown|missing required) field `(.*)`$", re.DOTALL)


def decode(body: bytes, schema: type[Schema], limits: Limits) -> Schema:
    if body.startswith(codecs.BOM_UTF8):
        body = body[len(codecs.BOM_UTF8) :]
    harmless = len(body) <= min(limits.max_json_items, limits.max_json_numbers, 2 * _FEW_NUMBERS) and (
        body.count(b"[") + body.count(b"{") <= limits.max_json_depth
    )
    numbers = 0 if harmless else count_numbers(body, limits)
    try:
        if numbers > min(_FEW_NUMBERS, limits.max_json_numbers):
            data, prompts = _apart_from_prompts(body, numbers, limits)
        else:
            data, prompts = msgspec.json.decode(body), {}
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _undecodable(body, error) from None
    _drop_absent(data)
    decoded = _converted(data, schema)
    for name, ids in prompts.items():
        setattr(decoded, name, ids)
    return decoded


def decode_query(query: Mapping[str, str], schema: type[Schema]) -> Schema:
    try:
        return msgspec.convert(dict(query), schema, strict=False)
    except msgspec.ValidationError as error:
        raise _invalid(str(error)) from None


def _apart_from_prompts(body: bytes, numbers: int, limits: Limits) -> tuple[Any, dict[str, Any]]:
    """The fields, with stand-ins of the right type for prompts of token ids; and those prompts as arrays."""
    fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    prompts = {}
    for name in _PROMPT_FIELDS.intersection(fields):
        if ids := id_arrays(fields[name]):
            prompts[name] = ids
            fields[name] = msgspec.Raw(b"[[0]]" if isinstance(ids, list) else b"[0]")
            numbers -= sum(map(len, ids)) if isinstance(ids, list) else len(ids)
    if numbers > limits.max_json_numbers:
        raise RequestError(
            f"The body has more than {limits.max_json_numbers} numbers beside its prompts (max_json_numbers)."
        )
    return {name: msgspec.json.decode(value) for name, value in fields.items()}, prompts


def _converted(data: Any, schema: type[Schema]) -> Schema:
    try:
        return msgspec.convert(data, schema, str_keys=True)
    except msgspec.ValidationError:
        # Schemas refuse foreign fields, so only a body that may have one pays for this search.
        drop_idle(data, schema)
    try:
        return msgspec.convert(data, schema, str_keys=True)
    except msgspec.ValidationError as error:
        raise _invalid(str(error)) from None


def _drop_absent(data: Any) -> None:
    """`null` means absent, and the hints for OpenAI's prompt cache change nothing here."""
    if type(data) is dict:
        for key, value in tuple(data.items()):
            if value is None or key.startswith("prompt_cache_"):
                del data[key]
            elif (type(value) is list or (type(value) is dict and key != "input")) and key not in _OPAQUE:
                _drop_absent(value)
    elif type(data) is list and data and type(data[0]) is dict:
        for entry in data:
            _drop_absent(entry)


def _invalid(message: str) -> RequestError:
    place = _PLACE.search(message)
    path, problem = (place[1], message[: place.start()]) if place else ("", message)
    if field := _FIELD.match(problem):
        path = f"{path}.{field[1][:100]}".removeprefix(".")
        problem = (
            "This field is required"
            if problem.startswith("Object missing")
            else "This field is not supported"
        )
    path = path.removesuffix("[...]")
    return RequestError(f"`{path or 'body'}`: {problem[:300]}.", param=path or None)


def _undecodable(body: bytes, error: Exception) -> RequestError:
    """Python's own encoder writes NaN and lone surrogates. Its decoder can find the field that has one."""
    try:
        path = _path_of_non_json(json.loads(body), "") if len(body) <= _SEARCHED_BYTES else None
    except (ValueError, RecursionError):
        path = None
    if not path:
        return RequestError(f"The body is not valid JSON: {error}.")
    path = path.encode(errors="replace").decode()[:200]
    return RequestError(f"`{path}`: Numbers must be finite and text must be valid Unicode.", param=path)


def _path_of_non_json(data: Any, path: str) -> str | None:
    if isinstance(data, dict):
        children = ((value, f"{path}.{key}".removeprefix(".")) for key, value in data.items())
    elif isinstance(data, list):
        children = ((value, f"{path}[{index}]") for index, value in enumerate(data))
    elif isinstance(data, str):
        return path if re.search("[\ud800-\udfff]", data) else None
    else:
        return path if isinstance(data, float) and not math.isfinite(data) else None
    return next(filter(None, (_path_of_non_json(*child) for child in children)), None)
