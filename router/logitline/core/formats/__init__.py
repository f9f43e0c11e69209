"""How each family writes reasoning and tool calls: a response template to read them, and a grammar."""

from collections.abc import Mapping
from typing import Any

from logitline.core.formats.base import Calls, ReplyFormat, Tool

__all__ = ["Calls", "ReplyFormat", "Tool", "find_format"]


def find_format(
    chat_template: str, own: dict[str, Any] | None, named: str | None, control_ids: Mapping[str, int]
) -> ReplyFormat | None:
    if named not in (None, "hermes"):
        raise ValueError(f"there is no format named {named}")
    if not named and "<tool_call>" not in chat_template:
        return None
    fields: dict[str, Any] = {
        "content": {"repeats": True, "join": ""},
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": "{content}"},
        },
    }
    reasoning = "reasoning_content" if "<think>" in chat_template else None
    if reasoning:
        fields[reasoning] = {"open": "<think>", "close": "</think>"}
    anchors = ["<|im_start|>assistant\n", "<|start_of_role|>assistant<|end_of_role|>"]
    return ReplyFormat("hermes", {"start_anchor": anchors, "fields": fields}, reasoning, "tool_calls")
