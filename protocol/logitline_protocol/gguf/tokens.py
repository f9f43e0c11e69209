"""The tokens that a GGUF file lists."""

from typing import Any, NamedTuple

from logitline_protocol.engine import LoadError
from logitline_protocol.gguf.header import Header

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4
ADDED = (UNKNOWN, CONTROL, USER_DEFINED)


class Token(NamedTuple):
    id: int
    text: str
    type: int


def read_tokens(header: Header) -> list[Token]:
    """Without the fillers that stand for the model's ids that have no token."""
    texts = header.get("tokenizer.ggml.tokens", list[str], [])
    types = for_each_token(header, "token_type", int, NORMAL)
    return [Token(n, text, types[n]) for n, text in enumerate(texts) if text != f"[PAD{n}]"]


def role_id(header: Header, role: str) -> int | None:
    found: int | None = header.get(f"tokenizer.ggml.{role}_token_id", int, None)
    return found


def for_each_token(header: Header, key: str, kind: Any, default: object) -> list[Any]:
    count = len(header.get("tokenizer.ggml.tokens", list, []))
    values: list[Any] = header.get(f"tokenizer.ggml.{key}", list[kind], [default] * count)
    if len(values) != count:
        raise LoadError(f"{header.path} has {count} tokens, but {len(values)} in tokenizer.ggml.{key}")
    return values
