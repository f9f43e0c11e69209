"""Reasoning between two markers, at the start of a reply."""

import re
from typing import Any

from msgspec import Struct

from logitline.core.formats.lark import Lark


class Reasoning(Struct, frozen=True):
    opener: str
    closer: str
    inner_space: str = ""  # what the chat template writes inside the markers
    space_after: str = ""
    expected: bool = True  # a model opens it unless the prompt has closed it

    @property
    def field(self) -> dict[str, Any]:
        # Later in a reply, the opener is something that the answer talks about.
        return {"open_pattern": r"\A\s*" + re.escape(self.opener.rstrip()), "close": self.closer}

    def is_open(self, written: str) -> bool:
        return written.lstrip().startswith(self.opener.rstrip()) and self.closer not in written

    def lead(self, written: str) -> str:
        if self.expected and not written.strip():
            return self.opener + self.inner_space * 2 + self.closer + self.space_after
        return self.inner_space + self.closer + self.space_after if self.is_open(written) else ""

    def rest(self, lark: Lark) -> str:
        return lark.markup(self.closer, lark.text([self.closer]))
