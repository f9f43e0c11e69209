"""The `key=value` fields of a line, derived from the fields of a struct."""

from collections.abc import Callable, Iterable
from itertools import compress
from operator import ne
from typing import Any, NamedTuple, get_args

from msgspec import Struct, structs

from logitline_protocol import values
from logitline_protocol.borrowed import Borrowed
from logitline_protocol.params import Feature, unannotated
from logitline_protocol.shared import SHARED, derived


class _Form(NamedTuple):
    write: Callable[[Any], str]
    read: Callable[[str], Any]


def _write_texts(texts: Iterable[str]) -> str:
    return ",".join(map(values.write_text, texts))


def _read_texts(text: str) -> tuple[str, ...]:
    return tuple(map(values.read_text, text.split(",")))


_FORMS: dict[Any, _Form] = {
    int: _Form(str, values.read_integer),
    int | None: _Form(str, values.read_integer),
    # repr is the shortest text that reads back as the same float64.
    float: _Form(lambda value: repr(float(value)), float),
    str: _Form(values.write_text, values.read_text),
    tuple[int, ...]: _Form(values.write_ids, lambda text: tuple(values.read_ids(text))),
    tuple[str, ...]: _Form(_write_texts, _read_texts),
    tuple[tuple[int, float], ...]: _Form(
        lambda pairs: ",".join(f"{token}:{float(value)!r}" for token, value in pairs),
        lambda text: tuple(values.read_pairs(text)),
    ),
    tuple[tuple[int, ...], ...]: _Form(
        lambda runs: ",".join(":".join(map(str, run)) for run in runs),
        lambda text: tuple(values.read_runs(text)),
    ),
    frozenset[str]: _Form(
        lambda names: _write_texts(sorted(names)), lambda text: frozenset(_read_texts(text)) - {""}
    ),
    # A newer engine may have features that this release has no name for.
    frozenset[Feature]: _Form(
        lambda names: ",".join(name for name in get_args(Feature) if name in names),
        lambda text: frozenset(text.split(",")).intersection(get_args(Feature)),
    ),
}


def _words(annotation: Any) -> list[str]:
    """The words of a Literal, or of an optional one."""
    if isinstance(annotation, str):
        return [annotation]
    return [word for member in get_args(annotation) for word in _words(member)]


def word_reader(annotation: Any) -> Callable[[str], Any]:
    words = _words(annotation)

    def read(text: str) -> str:
        if text not in words:
            raise ValueError(f"{text[:40]!r} is not one of {', '.join(words)}")
        return text

    return read


def _form(annotation: Any) -> _Form:
    return _FORMS.get(annotation) or _Form(str, word_reader(annotation))


class Keys:
    """Writes and reads the fields of one struct, except those that its line gives by position."""

    def __init__(
        self, struct: type[Struct], *, positional: Iterable[str] = (), always: Iterable[str] = ()
    ) -> None:
        fields = [field for field in structs.fields(struct) if field.name not in positional]
        self._forms = {f.name: _form(unannotated(f.type)) for f in fields}
        self._names = struct.__struct_fields__
        self._omitted = [object() if f.name in always else f.default for f in structs.fields(struct)]
        self._required = [f.name for f in fields if f.required]

    def write(self, struct: Struct) -> str:
        """Each field that is not at its default, after a space."""
        text = ""
        for name in compress(self._names, map(ne, structs.astuple(struct), self._omitted)):
            if name in self._forms:
                text += f" {name}={self.write_value(name, getattr(struct, name))}"
        return text

    def write_value(self, name: str, value: Any) -> str:
        write = str if type(value) is values.Reference else self._forms[name].write
        return derived(value, write) if type(value) in SHARED else write(value)

    def read(
        self, fields: Iterable[str], *, skip_unknown: bool, borrowed: Borrowed | None = None
    ) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for field in fields:
            name, equals, text = field.partition("=")
            if not equals:
                raise ValueError(f"{field[:40]!r} is not key=value")
            if name in found:
                raise ValueError(f"{name} is given twice")
            if name in self._forms:
                read = self._forms[name].read
                try:
                    found[name] = borrowed.value(text, read) if borrowed else read(text)
                except ValueError as error:
                    raise ValueError(f"{name}: {error}") from None
            elif not skip_unknown:
                raise ValueError(f"unknown key {name[:40]!r}")
        for name in self._required:
            if name not in found:
                raise ValueError(f"{name} is missing")
        return found
