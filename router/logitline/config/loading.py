"""Reads a config file, and says in one line what is wrong with a broken one."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from logitline.config.schema import Config
from logitline.errors import StartupError

KEY_VARIABLES = {
    "api_key": "LOGITLINE_API_KEY",
    "admin_key": "LOGITLINE_ADMIN_KEY",
    "worker_key": "LOGITLINE_WORKER_KEY",
}


def load_config(path: str | os.PathLike[str]) -> Config:
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if not text.strip():
        # More likely a failed save than a wish for the defaults, which have no API key.
        raise StartupError(f"{path} is empty")
    try:
        return parse_config(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise StartupError(f"{path} is not valid TOML: {error}") from None
    except StartupError as error:
        raise StartupError(f"{path}: {error}") from None


def parse_config(document: Mapping[str, Any]) -> Config:
    _check_names(document, inspect.type_info(Config), "")
    try:
        return msgspec.convert(document, Config)
    except msgspec.ValidationError as error:
        # TOML has no null, so offering it would only mislead.
        problem, _, where = re.sub(r" \| null", "", str(error)).partition(" - at `$.")
        raise StartupError(f"`{where}: {problem}" if where else problem) from None


def with_environment(config: Config) -> Config:
    """Fill in the keys that the config leaves out from their environment variables."""
    found = {
        key: os.environ[variable]
        for key, variable in KEY_VARIABLES.items()
        if getattr(config, key) is None and os.environ.get(variable)
    }
    return msgspec.structs.replace(config, **found)


def _check_names(value: object, expected: inspect.Type, where: str) -> None:
    """Refuse unknown keys and choices with the nearest valid one, which msgspec does not offer."""
    match expected, value:
        case inspect.UnionType(types=options), _:
            for option in options:
                _check_names(value, option, where)
        case inspect.StructType(fields=fields), dict():
            types = {field.name: field.type for field in fields}
            for key, item in value.items():
                path = f"{where}.{key}".removeprefix(".")
                if key not in types:
                    raise StartupError(f"unknown key {path!r}; {_key_hint(key, types)}")
                _check_names(item, types[key], path)
        case inspect.VarTupleType(item_type=inspect.StructType()), dict() | int():
            raise StartupError(f"`{where}` is a list of tables: start each with a line [[{where}]]")
        case inspect.CollectionType(item_type=item_type), list():
            for index, item in enumerate(value):
                _check_names(item, item_type, f"{where}[{index}]")
        case inspect.LiteralType(values=choices), str() if value not in choices:
            raise StartupError(f"`{where}` cannot be {value!r}; choose from {', '.join(map(str, choices))}")


def _key_hint(key: str, siblings: Iterable[str]) -> str:
    homes = {field.name: "at the top, before any table" for field in msgspec.structs.fields(Config)}
    tables = {"limits": "[limits]", "fleet": "[fleet]", "replicas": "[[replicas]]"}
    defaults = Config()
    for name, header in tables.items():
        table = getattr(defaults, name)
        keys = (table[0] if isinstance(table, tuple) else table).__struct_fields__
        homes |= dict.fromkeys(keys, f"under {header}")
    if key in homes:
        return f"it belongs {homes[key]}"
    return f"the nearest valid key is `{difflib.get_close_matches(key.lower(), siblings, 1, 0)[0]}`"
