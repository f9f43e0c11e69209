"""Our formats, and how a chat template's source tells which it has."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from logitline.core.formats import harmony, mistral
from logitline.core.formats.base import ReplyFormat
from logitline.core.formats.calls import CallSyntax
from logitline.core.formats.gemma import GemmaCalls
from logitline.core.formats.json_calls import JsonCalls
from logitline.core.formats.llama import LlamaCalls
from logitline.core.formats.python_calls import PythonCalls
from logitline.core.formats.reasoning import Reasoning
from logitline.core.formats.xml_calls import XmlCalls


class _Family(NamedTuple):
    signs: tuple[str, ...]  # all are in the chat template
    syntax: CallSyntax | None


# The first that fits is taken.
FAMILIES = {
    "harmony": _Family(("<|channel|>", "<|message|>"), harmony.HarmonyCalls()),
    "gemma4": _Family(("<|tool_call>", "<|turn>"), GemmaCalls()),
    "qwen_xml": _Family(("<tool_call>", "<function=", "<parameter="), XmlCalls()),
    "hermes": _Family(
        ("<tool_call>", '"arguments'), JsonCalls(["<tool_call>"], "</tool_call>", space=r'"\n"')
    ),
    "mistral": _Family(("[TOOL_CALLS]", "[ARGS]"), mistral.MistralCalls()),
    "mistral_list": _Family(("[TOOL_CALLS]",), mistral.LISTED_CALLS),
    "olmo3": _Family(("<function_calls>", "<functions>"), PythonCalls()),
    "phi4_mini": _Family(
        ("<|tool|>", "<|/tool|>"), JsonCalls(["<|tool_call|>"], "<|/tool_call|>", listed=True)
    ),
    # Granite 3.1 is told to write the token, and often writes the text.
    "granite3": _Family(
        ("<|tool_call|>", "<|start_of_role|>"), JsonCalls(["<|tool_call|>", "<tool_call>"], listed=True)
    ),
    "llama3": _Family(("<|start_header_id|>", '"parameters"'), LlamaCalls()),
    "think": _Family(("</think>",), None),
}
_DEEPSEEK_TURN = "<\uff5cAssistant\uff5c>"
_ANCHORS = {
    "<|im_start|>": r"<\|im_start\|>assistant(?:\n|<\|im_sep\|>)",
    "<|start_of_role|>": r"<\|start_of_role\|>assistant[^<]*<\|end_of_role\|>",
    "<|start_header_id|>": r"<\|start_header_id\|>assistant<\|end_header_id\|>\n\n",
    "<|start|>": r"<\|start\|>assistant",
    "<|assistant|>": r"<\|assistant\|>",
    "<|turn>": r"<\|turn>model\n|<tool_response\|>",
    "[/INST]": r"\[/INST\]|\[/TOOL_RESULTS\]",
    _DEEPSEEK_TURN: _DEEPSEEK_TURN,
}
# With turns of an unknown kind, the message has begun only if the prompt ends by starting to reason.
_LAST_RESORT = r"(?=<think>\s*(?:</think>\s*)?\Z)|(?<!</?think>\s*)\Z"


def recognise(chat_template: str) -> str | None:
    source = chat_template.replace('\\"', '"')
    return next((name for name, family in FAMILIES.items() if all(s in source for s in family.signs)), None)


def our_format(name: str, chat_template: str, control_ids: Mapping[str, int]) -> ReplyFormat:
    syntax, reasoning = FAMILIES[name].syntax, _reasoning(name, chat_template)
    fields: dict[str, Any] = {"content": {"repeats": True, "join": "\n"}}
    reasoning_field = None
    if name == "harmony":
        fields, reasoning_field = dict(harmony.FIELDS), "thinking"
    elif reasoning:
        reads_thinking = re.search(r"""message(\.|\[['"]|\.get\(['"])thinking\b""", chat_template)
        reasoning_field = (
            "thinking" if reads_thinking and "reasoning_content" not in chat_template else "reasoning_content"
        )
        fields[reasoning_field] = reasoning.field
        if "<response>" in chat_template:
            fields["content"]["close_pattern"] = r"<response>(?<=</think>\s*<response>)|</response>\s*\Z"
    if syntax:
        fields["tool_calls"] = syntax.field
    anchor = "|".join(pattern for sign, pattern in _ANCHORS.items() if sign in chat_template) or _LAST_RESORT
    return (harmony.Harmony if name == "harmony" else ReplyFormat)(
        name=name,
        template={"defaults": {"role": "assistant"}, "start_anchor_pattern": anchor, "fields": fields},
        reasoning_field=reasoning_field,
        calls_field="tool_calls" if syntax else None,
        control_ids=control_ids,
        reasoning=reasoning,
        syntax=syntax,
        id_length=mistral.ID_LENGTH if name.startswith("mistral") else None,
    )


def _reasoning(name: str, chat_template: str) -> Reasoning | None:
    if name == "gemma4":
        return Reasoning("<|channel>thought\n", "<channel|>", expected=False)
    if "[THINK]" in chat_template:
        return Reasoning("[THINK]", "[/THINK]")
    if name == "think" or "<think>" in chat_template or "</think>" in chat_template:
        # Others have the markers for their history alone, or reason only when the system message asks for it.
        expected = "enable_thinking" in chat_template or _DEEPSEEK_TURN in chat_template
        return Reasoning("<think>", "</think>", "\n", "\n\n", expected)
    return None
