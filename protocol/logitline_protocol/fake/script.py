"""Replies that a test dictates to the fake engine."""

from pathlib import Path

import msgspec

from logitline_protocol.lines import Begin
from logitline_protocol.shared import outside


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    after: list[int]
    reply: list[int]


def scripted_reply(script: Path, begin: Begin, vocab: int) -> list[int]:
    """That of the last entry whose `after` is in the prompt, or no ids. Raises OSError and ValueError."""
    prompt = _delimited(list(begin.ids[: len(begin.ids) - begin.params.resume]))
    entries = msgspec.json.decode(script.read_bytes(), type=list[_Entry]) if script.exists() else []
    reply = next((entry.reply for entry in reversed(entries) if _delimited(entry.after) in prompt), [])
    if outside(reply, vocab):
        raise ValueError("a reply has an id outside the vocabulary")
    return reply


def _delimited(ids: list[int]) -> str:
    return "," + "".join(f"{token}," for token in ids)
