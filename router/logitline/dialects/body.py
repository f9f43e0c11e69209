"""Decode a JSON body into a schema, or say which field is wrong."""

import codecs
import json
import math
import re
from typing import Any, TypeVar

import msgspec
import numpy as np

from logitline.errors import RequestError
from logitline.limits import Limits

Schema = TypeVar("Schema")

_IDLE = frozenset({"metadata", "safety_identifier", "service_tier", "store", "user"})
_IDLE_VALUES: tuple[tuple[str, object], ...] = (("best_of", 1), ("tools", []))
# These hold the client's own JSON, in which null is a value.
_OPAQUE = frozenset({"chat_template_kwargs", "custom_params", "data", "json", "schema"})
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STRUCTURE_STEPS = bytes.maketrans(b'"[{]}', b"\x00\x01\x01\xff\xff")
_SEARCHED_BYTES = 2**21  # a larger body is refused quickly instead, with the offset of the fault
_PLACE = re.compile(r" - at (?:`key` in )?`\$\.?([^`]*)`$")
_FIELD = re.compile(r"Object (?:contains unknown|missing required) field `(.*)`$", re.DOTALL)


def decode(body: bytes, schema: type[Schema], limits: Limits) -> Schema:
    body = body.removeprefix(codecs.BOM_UTF8)
    _check_structure(body, limits)
    try:
        data = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _undecodable(body, error) from None
    _drop_idle(data)
    _drop_absent(data)
    try:
        return msgspec.convert(data, schema, str_keys=True)
    except msgspec.ValidationError as error:
        raise _invalid(str(error)) from None


def _check_structure(body: bytes, limits: Limits) -> None:
    """Refuse deep nesting and swarms of containers before any object is built for them."""
    if len(body) <= limits.max_json_items and body.count(b"[") + body.count(b"{") <= limits.max_json_depth:
        return
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_STRUCTURE_STEPS, _NOT_STRUCTURE)
    steps = np.frombuffer(marks, np.int8)
    steps = steps[~np.logical_xor.accumulate(steps == 0)]  # leaves brackets and closing quotes
    if np.count_nonzero(steps >= 0) > limits.max_json_items:
        raise RequestError(
            f"The body has more than {limits.max_json_items} strings, arrays and objects (max_json_items)."
        )
    if steps.cumsum(dtype=np.int32).max(initial=0) > limits.max_json_depth:
        raise RequestError(f"The body is nested deeper than {limits.max_json_depth} levels (max_json_depth).")


def _drop_idle(data: Any) -> None:
    """Clients send these by habit, to any route, and they change nothing."""
    if type(data) is dict:
        for key in _IDLE.intersection(data):
            del data[key]
        for key, value in _IDLE_VALUES:
            if data.get(key) == value:
                del data[key]


def _drop_absent(data: Any) -> None:
    """`null` means absent, and the hints for OpenAI's prompt cache change nothing here."""
    if type(data) is dict:
        for key, value in tuple(data.items()):
            if value is None or key.startswith("prompt_cache_"):
                del data[key]
            elif type(value) in (dict, list) and key not in _OPAQUE:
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
