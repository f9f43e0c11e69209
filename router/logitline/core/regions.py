"""A response template, as the reader of one reply uses it.

transformers' parser gives up on a whole reply at its first malformed call. So it first only finds the
regions, keeping each call as it was written, and then reads each call by itself.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

import regex

from logitline.core.control import MARK
from logitline.core.formats import ReplyFormat

UNCLAIMED = ""  # the field of what the template would drop
# Half a surrogate pair like any other, but once decoded it would be taken for ours and dropped.
_ESCAPED_MARK = re.compile(r"(?<!\\)(?:\\\\)*\\u[dD]800(?!\\u[dD][c-fC-F])")
_WHOLE = {"start_anchor_pattern": r"\A"}


class Regions:
    def __init__(self, form: ReplyFormat) -> None:
        from transformers.utils.chat_parsing import ResponseParser
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self.format = form
        self._parser = ResponseParser
        self._anchor = load_response_template(form.template).start_anchor_re
        fields = form.template["fields"]
        texts = {name: _as_text(field) for name, field in fields.items() if name != form.calls_field}
        if all(_pattern(field, "open") for field in fields.values()):
            texts[UNCLAIMED] = {}
        self._without_calls = self._with_calls = load_response_template(_WHOLE | {"fields": texts})
        if form.calls_field:
            self._calls = calls = fields[form.calls_field]
            self._with_calls = load_response_template(
                _WHOLE | {"fields": texts | {form.calls_field: _as_written(calls)}}
            )
            self._one_call = load_response_template(_WHOLE | {"fields": {"calls": calls | {"repeats": True}}})

    def written(self, prompt: str) -> str:
        """What a prompt has of the assistant's last message."""
        return prompt[max((found.end() for found in self._anchor.finditer(prompt)), default=len(prompt)) :]

    def finder(self, written: str, calls: bool) -> Any:
        """A ResponseParser. The value of a call's region is its opening, its body and its close."""
        return self._parser(self._with_calls if calls else self._without_calls, prefix=written)

    def calls(self, pieces: list[str], tools: Sequence[dict[str, Any]]) -> list[tuple[str, str]]:
        """The names and JSON arguments in a region. None at all if anything in it is malformed."""
        tags = self._calls.get("content_args", {}).get("tag_pattern")
        try:
            parser = self._parser(self._one_call, prefix="", tools=list(tools))
            parser.feed("".join(pieces))
            [found] = parser.finalize()[0]["calls"]
            calls = [_call(each) for each in (found if isinstance(found, list) else [found])]
            return [] if _ESCAPED_MARK.search(pieces[1]) or (tags and _stray(tags, pieces[1])) else calls
        except Exception:  # A template is a program, and a model writes what it likes.
            return []


def _call(found: dict[str, Any]) -> tuple[str, str]:
    function = found.get("function", found)
    name, arguments = function["name"].replace(MARK, ""), function.get("arguments", {})
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not (name and isinstance(arguments, dict)):
        raise ValueError
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False).replace(MARK, "")
    (name + text).encode()  # an escape may have been half a surrogate pair
    return name, text


def _stray(tags: str, body: str) -> bool:
    """transformers passes over an argument whose tag is broken."""
    return bool(regex.sub(tags, "", body, flags=regex.DOTALL).strip())


def _pattern(field: dict[str, Any], side: str) -> str:
    literals = field.get(side, [])
    literals = [literals] if isinstance(literals, str) else sorted(literals, key=len, reverse=True)
    return str(field.get(f"{side}_pattern", "|".join(map(re.escape, literals))))


def _as_text(field: dict[str, Any]) -> dict[str, Any]:
    markers = {key: value for key, value in field.items() if key.startswith(("open", "close"))}
    return markers | {"transform": "{content}"}  # without which a pattern may have no named group


def _as_written(field: dict[str, Any]) -> dict[str, Any]:
    # A region that the reply's end closes has the empty `_close` of its opening.
    found = {
        "open_pattern": f"(?P<_open>{_pattern(field, 'open')})(?P<_close>)",
        "content_args": {"strip": False},
        "transform": ["{_open}", "{content}", "{_close}"],
    }
    close = _pattern(field, "close")
    return found | {"close_pattern": f"(?P<_close>{close})"} if close else found
