"""The engine's side of SHARE and UNSHARE: each shared text is parsed once."""

import re
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from logitline_protocol.shared import shared
from logitline_protocol.values import read_ids

# As many as a line could spell out. References must not make a short line cost more than the longest one.
_MOST_IDS = 2**25
_REFERENCE = re.compile(r"(?:^|,|(?<=,))(@\d+)(?:,|$)")


class Borrowed:
    """What one connection has shared. It is false while that is nothing."""

    def __init__(self) -> None:
        self._texts: dict[str, tuple[str, dict[object, Any]]] = {}

    def __bool__(self) -> bool:
        return bool(self._texts)

    def keep(self, number: int, text: str) -> None:
        self._texts[f"@{number}"] = text, {}

    def drop(self, number: int) -> None:
        self._texts.pop(f"@{number}", None)

    def value(self, text: str, read: Callable[[str], Any]) -> Any:
        """A key's value. All BGENs that refer to it get the same object."""
        if text not in self._texts:
            return read(text)
        source, readings = self._texts[text]
        if read not in readings:
            readings[read] = shared(read(source))
        return readings[read]

    def ids(self, text: str) -> list[int]:
        """A list in which any element may be a reference."""
        if "@" not in text:
            return read_ids(text)
        ids: list[int] = []
        for part in _REFERENCE.split(text):
            ids += self.value(part, _read_array)
            if len(ids) > _MOST_IDS:
                raise ValueError(f"there are more than {_MOST_IDS} ids")
        return ids


def _read_array(text: str) -> Sequence[int]:
    """A batch may share thousands of prompts, which stay until its end."""
    try:
        return array("i", read_ids(text))
    except OverflowError:
        raise ValueError("an id is above 2^31") from None
