"""Which files of a repository a quantization means."""

import re
from collections.abc import Iterable
from pathlib import Path

_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
_QUANTIZATION = re.compile(r"((?:UD-)?[^-./]+)\.gguf$")


def parts(file: str) -> list[str]:
    """All the files of a model that may be split, given any of them."""
    if (found := _PART.search(file)) is None:
        return [file]
    numbers = range(1, int(found[1]) + 1)
    return [_PART.sub(f"-{number:05}-of-{found[1]}", file) for number in numbers] or [file]


def in_folder(folder: str) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in Path(folder).rglob("*.gguf")]


def matching(files: Iterable[str], wanted: str) -> list[str]:
    """The first file of each model that fits. `wanted` is a quantization, or a file's whole name."""
    models = _models(files)
    if wanted.endswith(".gguf"):
        return [first for first in models.values() if _PART.sub("", first) == _PART.sub("", wanted)]
    exact = [first for name, first in models.items() if _quantization(name) == wanted.upper()]
    return exact or [first for name, first in models.items() if _quantization(name) == f"UD-{wanted.upper()}"]


def quantizations(files: Iterable[str]) -> list[str]:
    return sorted(set(map(_quantization, _models(files))))


def _models(files: Iterable[str]) -> dict[str, str]:
    """A model may be there both whole and split, and then the whole one counts. A projector is no model."""
    own = sorted(file for file in files if file.endswith(".gguf") and "mmproj" not in file.lower())
    return {_PART.sub("", file): parts(file)[0] for file in own}


def _quantization(name: str) -> str:
    return found[1].upper() if (found := _QUANTIZATION.search(name)) else ""
