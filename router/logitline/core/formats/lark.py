"""Puts a `composed` grammar together. Each method gives an expression in llguidance's Lark.

Its lexer is greedy and never goes back, so free text has to be kept from running over the marker after it.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from logitline_protocol.lines import GrammarKind

Grammar = tuple[GrammarKind, str]
ANY = "/(?s:.*)/"
NOTHING = '""'


def literal(text: str) -> str:
    return json.dumps(text)


def either(options: Iterable[str]) -> str:
    return "(" + " | ".join(options) + ")"


class Lark:
    def __init__(self, control_ids: Mapping[str, int]) -> None:
        self._control_ids = control_ids
        self._lines: list[str] = []
        self._terminals: dict[str, str] = {}
        self._embedded: dict[Grammar, str] = {}
        self._rules = 0

    def composed(self, start: str) -> Grammar:
        main: Grammar = ("lark", "\n".join([f"start: {start}", *self._lines]))
        return "composed", json.dumps({"reply": main} | {name: part for part, name in self._embedded.items()})

    def new_name(self) -> str:
        self._rules += 1
        return f"rule{self._rules}"

    def rule(self, expression: str, name: str | None = None) -> str:
        name = name or self.new_name()
        self._lines.append(f"{name}: {expression}")
        return name

    def terminal(self, expression: str) -> str:
        if expression not in self._terminals:
            name = self._terminals[expression] = f"TEXT{len(self._terminals)}"
            self._lines.append(f"{name}: {expression}")
        return self._terminals[expression]

    def embed(self, grammar: Grammar) -> str:
        return "@" + self._embedded.setdefault(grammar, f"part{len(self._embedded)}")

    def json(self, schema: dict[str, Any]) -> str:
        return self.embed(("json_schema", json.dumps(schema)))

    def text(self, without: Iterable[str], within: str = ANY) -> str:
        """A control token needs no leaving out: where a grammar names its id, it is never text."""
        spelled = (marker for marker in without if not marker.startswith(tuple(self._control_ids)))
        return self.terminal(within + "".join(f" & ~({ANY} {literal(marker)} {ANY})" for marker in spelled))

    def markup(self, markup: str, after: str = "") -> str:
        """`after` is a terminal that cannot hold the markup."""
        names = sorted((name for name in self._control_ids if name in markup), key=len, reverse=True)
        first, *rest = re.split("(" + ("|".join(map(re.escape, names)) or "(?!)") + ")", markup)
        opening = self.terminal(f"{after} {literal(first)}") if first else after
        pieces = (
            f"<[{self._control_ids[each]}]>" if each in names else literal(each) for each in rest if each
        )
        return " ".join([opening, *pieces]).strip() or NOTHING

    def members(self, members: Sequence[tuple[str, bool]], further: str | None, separator: str) -> str:
        """Each member in turn, which may be left out unless it is required, and then any further ones."""
        comma = literal(separator)
        later = self.rule(f"({comma} {further})*") if further else NOTHING
        first = f"({further} {later})?" if further else NOTHING
        for expression, required in reversed(members):
            member = self.rule(expression)
            first = self.rule(f"{member} {later}" + ("" if required else f" | {first}"))
            later = self.rule(f"({comma} {member}){'' if required else '?'} {later}")
        return first
