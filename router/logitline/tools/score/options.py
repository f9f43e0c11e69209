"""What a user chooses that decides the bytes of an output."""

from typing import Literal

import msgspec
from msgspec import Struct

from logitline.errors import StartupError
from logitline.tools.score.forms import FIELDS


class Options(Struct, frozen=True, kw_only=True):
    field: str = "logprobs"
    top_k: int = 0
    temperature: float = 1.0
    columns: dict[str, str] = msgspec.field(default_factory=dict)  # our name for a field, and the row's
    turns: Literal["last", "all"] = "last"
    stride: int | None = None
    window: int | None = None  # by default the model's context

    def __post_init__(self) -> None:
        if self.window and not self.stride:
            raise StartupError("--window needs --stride")

    def flags_unlike(self, other: "Options") -> str:
        """How these options were given, where they differ from the others."""
        flags = []
        for name in self.__struct_fields__:
            value = getattr(self, name)
            flag = "--column" if name == "columns" else "--" + name.replace("_", "-")
            if value == getattr(other, name):
                continue
            if value in (None, {}):
                flags.append(f"no {flag}")
            elif isinstance(value, dict):
                flags += (f"{flag} {ours}={theirs}" for ours, theirs in value.items())
            else:
                flags.append(f"{flag} {value}")
        return " ".join(flags)


def read_columns(pairs: list[str] | None) -> dict[str, str]:
    columns: dict[str, str] = {}
    for pair in pairs or ():
        ours, equals, theirs = pair.partition("=")
        if not equals or ours not in FIELDS:
            raise StartupError(
                f"--column takes FIELD=NAME, not {pair!r}. The fields are {', '.join(FIELDS)}."
            )
        if columns.setdefault(ours, theirs) != theirs:
            raise StartupError(f"--column gives `{ours}` twice")
    return dict(sorted(columns.items()))
