"""Turn the arguments of Engine into a config."""

import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import msgspec

from logitline.config import Config, load_config, with_environment
from logitline.config.loading import parse_config
from logitline.errors import StartupError

Processors = Mapping[str, type | str] | Iterable[type]
Adapters = Mapping[str, str | os.PathLike[str]] | list[Any] | tuple[Any, ...]


def engine_config(
    base: Config | str | os.PathLike[str] | None,
    settings: dict[str, Any],
    workers: dict[str, Any],
    tables: dict[str, dict[str, str]],
) -> Config:
    """`settings` override the base, `workers` replace its replicas, and `tables` add. None is not given."""
    document = msgspec.to_builtins(base if isinstance(base, Config) else load_config(base)) if base else {}
    document |= _given(settings)
    document |= {name: document.get(name, {}) | table for name, table in tables.items()}
    if workers := _given(workers):
        document["replicas"] = [workers]
    return with_environment(parse_config(document))


def adapter_paths(adapters: Adapters) -> dict[str, str]:
    """SGLang also takes a list of "NAME=PATH", of paths that are their own names, and of dicts."""
    if isinstance(adapters, Mapping):
        pairs = list(adapters.items())
    elif isinstance(adapters, list | tuple):
        pairs = list(map(_named_adapter, adapters))
    else:
        raise StartupError(f"`lora` maps names to folders, and cannot be {adapters!r:.100}")
    paths = {name: os.fspath(path) if isinstance(path, os.PathLike) else path for name, path in pairs}
    if len(paths) < len(pairs):
        raise StartupError("`lora` has a name twice")
    return paths


def _named_adapter(entry: Any) -> tuple[str, Any]:
    match os.fspath(entry) if isinstance(entry, os.PathLike) else entry:
        case {"lora_name": str(name), "lora_path": path}:
            return name, path
        case str(text):
            name, _, path = text.partition("=")
            return name, path or text
    raise StartupError(f'an entry of `lora` is "NAME=PATH", and cannot be {entry!r:.100}')


def processor_specs(processors: Processors, folder: Path) -> dict[str, str]:
    """Workers are new processes that never import the caller's script, so classes reach them as files."""
    named = (
        processors if isinstance(processors, Mapping) else {_class_name(each): each for each in processors}
    )
    return {
        name: source if isinstance(source, str) else _pickled(source, folder / str(number))
        for number, (name, source) in enumerate(named.items())
    }


def _class_name(processor: type) -> str:
    if not isinstance(processor, type):
        raise StartupError(f"`processors` takes classes, not {processor!r}")
    return processor.__name__


def _pickled(processor: type, folder: Path) -> str:
    path = folder / f"{_class_name(processor)}.pickle"
    folder.mkdir()
    # The class's module may be one that only the caller can import, such as a file beside the script.
    module = sys.modules.get(processor.__module__)
    by_value = module is not None and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
    if by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        path.write_bytes(cloudpickle.dumps(processor))
    except Exception as error:  # Pickling runs the class's own hooks.
        raise StartupError(
            f"the processor {processor.__name__} cannot be sent to a worker: {error}"
        ) from error
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)
    return str(path)


def _given(document: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in document.items() if value is not None}
