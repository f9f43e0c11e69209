"""The base of all request schemas, and the foreign fields that it lets pass."""

import json
from functools import cache
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct, inspect

from logitline.dialects.bodies.idle import EVERY_ROUTE, Idle
from logitline.errors import RequestError

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Name = Annotated[str, Meta(max_length=512)]


class Strict(Struct, kw_only=True, forbid_unknown_fields=True):
    """The base of all request schemas: a field works, or is refused by name."""

    idle: ClassVar[Idle] = {}  # foreign fields that pass at certain values


def drop_idle(data: Any, schema: type) -> None:
    """Raises for a foreign field that asks for something."""
    _drop_idle(data, _shape(schema), "")


def _drop_idle(data: Any, shape: inspect.Type, path: str) -> None:
    match shape, data:
        case inspect.Metadata(type=inner), _:
            _drop_idle(data, inner, path)
        case inspect.UnionType(types=options), _:
            for option in options:
                _drop_idle(data, option, path)
        case inspect.CollectionType(item_type=entries), list():
            for index, entry in enumerate(data):
                if type(entry) is dict:
                    _drop_idle(entry, entries, f"{path}[{index}]")
        case inspect.StructType(tag=tag), dict() if tag is None or data.get(shape.tag_field, tag) == tag:
            declared, idle = _fields(shape.cls, not path)
            for key, value in tuple(data.items()):
                place = f"{path}.{key}" if path else key
                if key in declared:
                    if type(value) in (dict, list):
                        _drop_idle(value, declared[key], place)
                elif key in idle:
                    _check_idle(value, idle[key], place)
                    del data[key]


def _check_idle(value: object, idle: tuple[object, ...], path: str) -> None:
    if value not in idle:
        names = " or ".join(
            json.dumps(each) if isinstance(each, str | float | int | list | dict) else str(each)
            for each in idle
        )
        exception = f", and passes only as {names}" if names else ""
        raise RequestError(f"`{path}`: This field is not supported{exception}.", param=path)


@cache
def _shape(schema: type) -> inspect.Type:
    return inspect.type_info(schema)


@cache
def _fields(struct: type, at_top: bool) -> tuple[dict[str, inspect.Type], Idle]:
    """Those that the struct declares, and the foreign ones that it knows."""
    shape = _shape(struct)
    assert isinstance(shape, inspect.StructType)
    idle = dict(EVERY_ROUTE) if at_top else {}
    for base in reversed(struct.__mro__):
        idle |= vars(base).get("idle", {})
    return {field.encode_name: field.type for field in shape.fields}, idle
