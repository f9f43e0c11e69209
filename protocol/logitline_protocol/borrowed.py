"""The engine's side of SHARE and UNSHARE: each shared text is parsed once."""

import re
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from logitline_protocol.shared import shared
from logitline_protocol.values import read_ids

# As many as a line could spell out. References must not make a short line cost more than the longest one.
_MOST_IDS = 2**25
_RECENT_IDS = 2**18  # about 10 MB of int objects
_REFERENCE = re.compile(r"(?:^|,|(?<=,))(@\d+)(?:,|$)")


class Borrowed:
    """What one connection has shared. It is false while that is nothing."""

    def __init__(self) -> None:
        self._texts: dict[str, tuple[str, dict[object, Any]]] = {}
        # The latest runs of ids, last used last. Their BGENs share these int objects, which an array would
        # make anew for each, at four times the size of the list.
        self._recent: dict[str, list[int]] = {}
        self._recent_ids = 0

    def __bool__(self) -> bool:
        return bool(self._texts)

    def keep(self, number: int, text: str) -> None:
        self.drop(number)
        self._texts[f"@{number}"] = text, {}

    def drop(self, number: int) -> None:
        self._texts.pop(f"@{number}", None)
        self._forget(f"@{number}")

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
        parts = _REFERENCE.split(text)
        self._forget_older(set(parts))
        for part in parts:
            ids += self._run(part) if part in self._texts else _read_array(part)
            if len(ids) > _MOST_IDS:
                raise ValueError(f"there are more than {_MOST_IDS} ids")
        return ids

    def _run(self, reference: str) -> list[int]:
        run = self._forget(reference) or list(self.value(reference, _read_array))
        self._recent[reference] = run
        self._recent_ids += len(run)
        return run

    def _forget_older(self, wanted: set[str]) -> None:
        if self._recent_ids > _RECENT_IDS:
            for reference in [each for each in self._recent if each not in wanted]:
                self._forget(reference)
                if self._recent_ids <= _RECENT_IDS // 2:  # well below, so that this is seldom done
                    break

    def _forget(self, reference: str) -> list[int]:
        run = self._recent.pop(reference, [])
        self._recent_ids -= len(run)
        return run


def _read_array(text: str) -> Sequence[int]:
    """A batch may share thousands of prompts, which stay until its end."""
    try:
        return array("i", read_ids(text))
    except OverflowError:
        raise ValueError("an id is above 2^31") from None
