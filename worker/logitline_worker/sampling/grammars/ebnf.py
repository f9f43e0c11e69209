"""From GBNF to llguidance's Lark, whose expressions are nearly the same.

llguidance's own converter refuses or garbles what xgrammar takes: lines that start with `|`, most escapes,
a rule named `start`, and names that differ only in case.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

_PIECE = re.compile(
    r"""(?P<space>\s+|\#[^\n]*)
    | (?P<head>[\w-][\w.-]*)\s*::=
    | (?P<name>[\w-][\w.-]*)
    | "(?P<text>(?:[^"\\]|\\.)*)"
    | \[(?P<set>(?:[^\]\\]|\\.)*)\]
    | (?P<repeat>[*+?]|\{\s*[0-9]+\s*(?:,\s*[0-9]*\s*)?\})
    | (?P<sign>[()|.])""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_CHARACTERS = re.compile(_CHARACTER, re.DOTALL)
_RANGES = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_ESCAPES = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))

_Body = list[re.Match[str]]


def lark_of(source: str) -> str:
    """Raises ValueError."""
    rules = _rules(source)
    regular = _without_recursion(rules)
    # Capitals make a rule part of a lexeme, which is far quicker, and exact if it is the only one.
    names = {name: f"{'R' if name in regular else 'r'}{number}" for number, name in enumerate(rules)}
    lines = [f"{names[name]}: {' '.join(_translated(body, names))}" for name, body in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def _rules(source: str) -> dict[str, _Body]:
    rules: dict[str, _Body] = {}
    body: _Body | None = None
    place = 0
    while place < len(source):
        piece = _PIECE.match(source, place)
        if piece and piece["head"]:
            if piece["head"] in rules:
                raise _fault(source, place, "a rule is defined twice")
            body = rules[piece["head"]] = []
        elif not piece or not piece["space"]:
            if not piece or body is None:
                raise _fault(source, place, "this is not GBNF, whose rules read `name ::= ...`")
            body.append(piece)
        place = piece.end()
    if "root" not in rules:
        raise ValueError("it has no rule named `root`")
    return rules


def _without_recursion(rules: dict[str, _Body]) -> set[str]:
    order = TopologicalSorter(
        {name: {piece["name"] for piece in rules[name] if piece["name"]} for name in rules}
    )
    with suppress(CycleError):  # it still gives all that no cycle holds up
        order.prepare()
    found: set[str] = set()
    while ready := order.get_ready():
        found.update(ready)
        order.done(*ready)
    return found


def _translated(body: _Body, names: dict[str, str]) -> Iterator[str]:
    depth, empty, repeatable = 0, True, False
    for piece in body:
        sign = piece["sign"]
        depth += (sign == "(") - (sign == ")")
        try:
            if depth < 0 or (piece["repeat"] and not repeatable):
                raise ValueError("nothing comes before this that it could belong to")
            if empty and sign in ("|", ")"):
                yield '""'
            yield _piece(piece, names)
        except ValueError as error:
            raise _fault(piece.string, piece.start(), str(error)) from None
        empty = sign in ("|", "(")
        repeatable = not (empty or piece["repeat"])
    if depth:
        raise _fault(body[0].string, body[0].start(), "a `(` in this rule is not closed")
    if empty:
        yield '""'


def _piece(piece: re.Match[str], names: dict[str, str]) -> str:
    match piece.lastgroup:
        case "name" if piece[0] not in names:
            raise ValueError("no rule has this name")
        case "name":
            return names[piece[0]]
        case "text":
            return json.dumps("".join(map(_character, _CHARACTERS.findall(piece["text"]))))
        case "set":
            return _character_set(piece["set"])
    return "/(?s:.)/" if piece[0] == "." else "".join(piece[0].split())


def _character_set(members: str) -> str:
    """By code point, since a regex gives more signs a meaning than GBNF does."""
    negated = members.startswith("^")
    ranges = [
        "-".join(f"\\x{{{ord(_character(end)):x}}}" for end in ends if end)
        for ends in _RANGES.findall(members[negated:])
    ]
    if not ranges and not negated:
        raise ValueError("a set of characters is empty")
    return f"/[{'^' * negated}{''.join(ranges)}]/" if ranges else "/(?s:.)/"


def _character(written: str) -> str:
    if len(written) > 2:
        if (code := int(written[2:], 16)) > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
            raise ValueError(f"{written} is no character")
        return chr(code)
    if len(written) == 1 or not written[1].isalnum():
        return written[-1]
    if written[1] not in _ESCAPES:
        raise ValueError(f"{written} is no escape of GBNF")
    return _ESCAPES[written[1]]


def _fault(source: str, place: int, text: str) -> ValueError:
    line = source.count("\n", 0, place) + 1
    return ValueError(f"line {line}, at {source[place : place + 30]!r}: {text}")
