"""gpt-oss's reply: messages on channels, of which the last is the answer or a call."""

from typing import Any

from logitline.core.formats.base import ReplyFormat
from logitline.core.formats.calls import BARE_NAME, NAMED_CALL, Calls, CallSyntax
from logitline.core.formats.lark import Lark, either, literal
from logitline.core.formats.schemas import Schema
from logitline.errors import RequestError

_START, _CHANNEL, _MESSAGE, _END = "<|start|>assistant", "<|channel|>", "<|message|>", "<|end|>"
_ANALYSIS, _COMMENTARY, _FINAL = (
    f"{_CHANNEL}{name}{_MESSAGE}" for name in ("analysis", "commentary", "final")
)
_RECIPIENT = " to=functions."
_KIND = r"\s*(?:<\|constrain\|>)?\s*\w*<\|message\|>"
_FRAMING = rf"<\|start\|>assistant|<\|channel\|>(?:final|commentary){_KIND}|<\|(?:end|return)\|>"

FIELDS: dict[str, Any] = {
    "thinking": {"open": _ANALYSIS, "close": _END, "repeats": True, "join": "\n"},
    # Text has no opener of its own, so that what follows a header of an unknown kind is not lost.
    "content": {
        "close_pattern": _FRAMING,
        "repeats": True,
        "join": "\n",
    },
}


class HarmonyCalls(CallSyntax):
    """Never several, since a call ends with a stop id."""

    def __init__(self) -> None:
        self.openers = [_RECIPIENT]
        # The chat template writes the recipient before the channel, and the model mostly after it.
        channel, recipient = r"<\|channel\|>\w+", rf" to=functions\.(?P<name>{BARE_NAME})"
        before = rf"{recipient}(?<=(?:\A|<\|start\|>assistant) \S+)\s*{channel}"
        self.field = {
            "open_pattern": f"(?:{before}|{channel}{recipient}){_KIND}",
            "close": "<|call|>",
            "content": "json",
            "repeats": True,
            "transform": NAMED_CALL,
        }

    def call(self, lark: Lark, name: str, arguments: Schema) -> str:
        recipient, channel = literal(_RECIPIENT + name), lark.markup(f"{_CHANNEL}commentary")
        kind = f'(" " ({lark.markup("<|constrain|>")})? "json")?'
        header = f"({recipient} {channel} | {channel} {recipient}) {kind} {lark.markup(_MESSAGE)}"
        return f"{header} {lark.json(arguments.node)}"


class Harmony(ReplyFormat):
    def answer_lead(self, written: str) -> str:
        if self._is_at_answer(written):
            return ""
        return (_END if _is_in_message(written) else "") + (_START if written else "") + _FINAL

    def _is_at_answer(self, written: str) -> bool:
        return _FINAL in written

    def _reply(self, lark: Lark, written: str, answer: str | None, calls: Calls | None) -> str:
        text = lark.text([_START, _CHANNEL, _END])
        to_next = lark.markup(_END + _START, text)
        if self._is_at_answer(written):
            if calls and calls.required:
                raise RequestError("A call cannot follow an answer that has begun.", param="tools")
            return answer or text
        options = []
        if not (calls and calls.required):
            options.append(f"{lark.markup(_FINAL)} {answer}" if answer else lark.markup(_FINAL) + f" {text}")
        if calls:
            preamble = "" if calls.required or answer else f"({lark.markup(_COMMENTARY)} {to_next})?"
            options.append(f"{preamble} {self._syntax_after(written).any_call(lark, calls)}")
        if not written:
            return f"({lark.markup(_ANALYSIS)} {to_next})? {either(options)}"
        return f"{to_next if _is_in_message(written) else lark.markup(_START)} {either(options)}"


def _is_in_message(written: str) -> bool:
    return bool(written) and not written.endswith(_END)
