"""OLMo 3's calls: a line for each, as in Python, with keyword arguments whose values are JSON."""

import re

from logitline.core.formats.calls import BARE_NAME, NAMED_CALL, CallSyntax, outside_strings
from logitline.core.formats.lark import Lark, literal
from logitline.core.formats.schemas import Schema, Unenforceable

_OPENER, _CLOSER = "<function_calls>", "</function_calls>"
_KEY = r'[^\s"\\=,()<>]+'
_STRING = r'"(?:\\.|[^"\\])*+"'
_NESTED = rf'(?P<nested>[\[{{](?:[^"\[\]{{}}]++|{_STRING}|(?&nested))*+[\]}}])'
_VALUE = rf"(?P<value>{_STRING}|'[^'\\]*'|{_NESTED}|True|False|true|false|null|[-+.\deE]+)"
# By a value's first character, for what a model writes as Python would. None has no `value` to parse.
_PYTHON_PARSERS = {
    "'": {"name": "json", "args": {"string_delims": [["'", "'"]]}},
    "T": {"name": "bool"},
    "F": {"name": "bool"},
    "N": None,
}


class PythonCalls(CallSyntax):
    def __init__(self) -> None:
        self.openers = [_OPENER]
        # A later call has no marker. It takes the last one's parenthesis, so that it can be read by itself.
        later = rf"\)\n(?<=\A..|{_OPENER}(?:(?!{_CLOSER}).)*)"
        unquoted = outside_strings(rf"(?:{_OPENER}|\n){BARE_NAME}\(")
        self.field = {
            "open_pattern": rf"(?:{_OPENER}|{later})\s*(?P<name>{BARE_NAME})\(",
            "close_pattern": rf"\)\s*{_CLOSER}{unquoted}|(?=\)\n\s*[^\s<])",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": rf"(?P<key>{_KEY})\s*=\s*(?=(?P<first>.))(?:None|{_VALUE})\s*(?:,|\Z)",
                "value_parser": {"name": "json"},
                "value_parser_by": {"group": "first", "parsers": _PYTHON_PARSERS},
            },
            "repeats": True,
            "transform": NAMED_CALL,
        }

    def call(self, lark: Lark, name: str, arguments: Schema) -> str:
        def member(key: str | None, value: Schema) -> str:
            if key is not None and not re.fullmatch(_KEY, key):
                raise Unenforceable(f"the argument {key!r} has no name that can be a keyword")
            keyword = "/[A-Za-z_][A-Za-z0-9_-]*=/" if key is None else literal(f"{key}=")
            return f"{keyword} {lark.json(value.standalone())}"

        inside = arguments.any_branch(lambda branch: branch.members(lark, member, ", "))
        return f'{literal(f"{name}(")} {inside} ")"'

    def after_opener(self, lark: Lark, call: str, parallel: bool) -> str:
        calls = f'{call} ("\\n" {call})*' if parallel else call
        return f"{calls} {lark.markup(_CLOSER)}"
