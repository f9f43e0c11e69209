"""How each family writes reasoning and tool calls: a response template to read them, and a grammar."""

from collections.abc import Mapping
from typing import Any

from logitline.core.formats.base import ReplyFormat
from logitline.core.formats.calls import Calls, Tool
from logitline.core.formats.families import FAMILIES, our_format, recognise
from logitline.core.formats.foreign import foreign_format, read_response_template
from logitline.core.formats.lark import Grammar

__all__ = ["Calls", "Grammar", "ReplyFormat", "Tool", "find_format"]


def find_format(
    chat_template: str, own: dict[str, Any] | None, named: str | None, control_ids: Mapping[str, int]
) -> ReplyFormat | None:
    """`named` is a format or a file, and wins over the checkpoint's `own` template. Raises ValueError."""
    if named and named in FAMILIES:
        return our_format(named, chat_template, control_ids)
    name = recognise(chat_template)
    ours = our_format(name, chat_template, control_ids) if name else None
    if named:
        return foreign_format(named, read_response_template(named), ours, control_ids)
    return foreign_format("checkpoint", own, ours, control_ids) if own else ours
