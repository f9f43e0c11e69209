"""A response template that is not ours, with as much of a grammar as can be known for it."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from logitline.core.formats.base import ReplyFormat
from logitline.core.formats.calls import CallSyntax
from logitline.core.formats.families import FAMILIES
from logitline.core.formats.json_calls import JsonCalls
from logitline.core.formats.reasoning import Reasoning

_REASONING_FIELDS = ("thinking", "reasoning", "reasoning_content")


def read_response_template(path: str) -> Any:
    try:
        return json.loads(Path(path).expanduser().read_bytes())
    except OSError:
        names = ", ".join(sorted(FAMILIES))
        raise ValueError(f"`{path}` is neither a format ({names}) nor a file that can be read") from None
    except ValueError as error:
        raise ValueError(f"the response template {path} is not JSON: {error}") from None


def foreign_format(
    name: str, template: Any, like: ReplyFormat | None, control_ids: Mapping[str, int]
) -> ReplyFormat:
    """`like` is the format of ours that the chat template has."""
    from transformers.utils.chat_parsing.response_templates import load_response_template

    try:
        load_response_template(template)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the response template ({name}) is not valid: {error}") from None
    fields = template["fields"]
    reasoning_field = next((field for field in _REASONING_FIELDS if field in fields), None)
    calls_field = "tool_calls" if "tool_calls" in fields else None
    like = like or ReplyFormat(
        name=name, template={}, reasoning_field=None, calls_field=None, control_ids=control_ids
    )
    return replace(
        like,
        name=name,
        template=template,
        reasoning_field=reasoning_field,
        calls_field=calls_field,
        reasoning=(like.reasoning or _reasoning(fields[reasoning_field])) if reasoning_field else None,
        syntax=(like.syntax or _syntax(fields[calls_field])) if calls_field else None,
    )


def _marker(field: dict[str, Any], side: str) -> str | None:
    """Also from a pattern that is only a literal with white space around it."""
    if marker := field.get(side):
        return str(marker if isinstance(marker, str) else marker[0])
    pattern = field.get(f"{side}_pattern", "").removeprefix(r"\s*").removesuffix(r"\s*")
    is_literal = re.fullmatch(r"(\\\W|[^\\.^$*+?()\[\]{}|])+", pattern)
    return re.sub(r"\\(\W)", r"\1", pattern) if is_literal else None


def _reasoning(field: dict[str, Any]) -> Reasoning | None:
    opener, closer = _marker(field, "open"), _marker(field, "close")
    return Reasoning(opener, closer) if opener and closer else None


def _syntax(field: dict[str, Any]) -> CallSyntax | None:
    opener, closer = _marker(field, "open"), _marker(field, "close")
    if field.get("content") != "json" or not opener or (closer is None and "close_pattern" in field):
        return None
    listed, transform = field.get("transform_each", False), field.get("transform")
    function = transform.get("function") if isinstance(transform, dict) else None
    if function == "{content}" and not listed:
        function = {"name": "{content.name}", "arguments": "{content.arguments}"}
    if not isinstance(function, dict) or not (listed or (closer and field.get("repeats"))):
        return None
    placeholder = r"\{(\w+)\}" if listed else r"\{content\.(\w+)\}"
    name, arguments = (re.fullmatch(placeholder, str(function.get(key))) for key in ("name", "arguments"))
    if not (name and arguments):
        return None
    return JsonCalls([opener], closer or "", listed=listed, space=r"/[ \n]/?", keys=(name[1], arguments[1]))
