"""The tokenizer.json that a GGUF file was made from.

transformers' conversion leaves out normalizers and some of the splits, which changes ids, and importing it
would cost each worker seconds.
"""

from typing import Any

import msgspec
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from logitline_protocol.engine import LoadError
from logitline_protocol.gguf.header import Header
from logitline_protocol.gguf.splits import SPLITS
from logitline_protocol.gguf.tokens import (
    ADDED,
    CONTROL,
    NORMAL,
    UNKNOWN,
    USER_DEFINED,
    Token,
    for_each_token,
    read_tokens,
    role_id,
)

_SPACE = "\u2581"
_SPLIT_OF_OLD_FILES = {"gpt2": "gpt-2", "gptneox": "olmo"}  # from before there was a key for it


class UnknownTokenizer(LoadError):
    """The file may be sound, and its model can be served with another tokenizer."""


def tokenizer_json(header: Header) -> bytes | None:
    if not (tokens := read_tokens(header)):
        return None
    frame = Tokenizer(models.BPE())  # its vocabulary goes in as JSON, since building it takes time
    match kind := header.get("tokenizer.ggml.model", str):
        case "gpt2":
            model, starts = _byte_level(header, frame)
        case "llama" | "gemma4":
            tokens = [_respelled(token) for token in tokens]
            model, starts = _sentencepiece(header, frame, tokens), True
        case _:
            raise _unknown(header, "model", kind)
    frame.post_processor = _around(header, tokens, starts)
    whole = msgspec.json.decode(frame.to_str())
    whole["model"] |= model | {"vocab": _vocab(tokens)}
    whole["added_tokens"] = [_added(header, kind, token) for token in tokens if token.type in ADDED]
    return msgspec.json.encode(whole)


def _byte_level(header: Header, frame: Tokenizer) -> tuple[dict[str, Any], bool]:
    name = header.get("tokenizer.ggml.pre", str, _SPLIT_OF_OLD_FILES.get(header.architecture, "default"))
    if (split := SPLITS.get(name)) is None:
        raise _unknown(header, "pre", name)
    frame.pre_tokenizer, frame.decoder = split.pre_tokenizer(), decoders.ByteLevel()
    if split.composes:
        frame.normalizer = normalizers.NFC()
    return {"merges": _listed_merges(header), "ignore_merges": split.prefers_words}, split.adds_bos


def _sentencepiece(header: Header, frame: Tokenizer, tokens: list[Token]) -> dict[str, Any]:
    if header.get(key := "tokenizer.ggml.remove_extra_whitespaces", bool, False):
        raise _unknown(header, key.rpartition(".")[2], True)
    inward: list[Any] = [normalizers.Replace(" ", _SPACE)]
    outward: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if _adds_space(header):
        inward.insert(0, normalizers.Prepend(_SPACE))
        outward.append(decoders.Strip(" ", left=1))
    frame.normalizer, frame.decoder = normalizers.Sequence(inward), decoders.Sequence(outward)
    merges = _listed_merges(header) if "tokenizer.ggml.merges" in header.metadata else _merges(header, tokens)
    unknown = next((token.text for token in tokens if token.type == UNKNOWN), None)
    return {"merges": merges, "byte_fallback": True, "fuse_unk": True, "unk_token": unknown}


def _adds_space(header: Header) -> bool:
    return bool(header.get("tokenizer.ggml.add_space_prefix", bool, True))


def _respelled(token: Token) -> Token:
    """The converter writes an added run of spaces plainly."""
    is_run = token.type == USER_DEFINED and not token.text.strip(" ")
    return token._replace(text=_SPACE * len(token.text)) if is_run else token


def _listed_merges(header: Header) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ") for merge in header.get("tokenizer.ggml.merges", list[str]))
    return [(left, right) for left, _, right in pairs]


def _merges(header: Header, tokens: list[Token]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the piece with the best score."""
    scores = for_each_token(header, "scores", float, 0.0)
    pieces = {token.text: token.id for token in tokens if token.type == NORMAL}
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: -scores[pieces[piece]])
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]


def _vocab(tokens: list[Token]) -> dict[str, int]:
    """Added tokens at the end stay outside, as they usually were, where they get the same ids that way."""
    count = len(tokens)
    if len({token.text for token in tokens}) == tokens[-1].id + 1:
        while count and tokens[count - 1].type in (CONTROL, USER_DEFINED):
            count -= 1
    return {token.text: token.id for token in tokens[:count]}


def _added(header: Header, kind: str, token: Token) -> dict[str, Any]:
    """A file keeps no flags, and the converter makes Gemma 4's markup visible."""
    is_phi3 = (header.architecture, kind) == ("phi3", "llama")
    return {
        "content": token.text,
        "special": token.type != USER_DEFINED or (kind == "gemma4" and "|" in token.text),
        "normalized": kind != "gpt2" and not token.text.strip(_SPACE) and not _adds_space(header),
        "rstrip": is_phi3 and token.text not in ("<unk>", "<s>", "<|endoftext|>"),
    }


def _around(header: Header, tokens: list[Token], adds_bos: bool) -> processors.TemplateProcessing:
    pieces, special = ["$A"], []
    for role, default, place in ("bos", adds_bos, 0), ("eos", False, 2):
        if header.get(f"tokenizer.ggml.add_{role}_token", bool, default):
            wanted = role_id(header, role)
            if (token := next((token for token in tokens if token.id == wanted), None)) is None:
                raise LoadError(f"{header.path} adds a {role} token to texts, but has none")
            pieces.insert(place, role)
            special.append({"id": role, "ids": [token.id], "tokens": [token.text]})
    return processors.TemplateProcessing(single=pieces, special_tokens=special)


def _unknown(header: Header, key: str, value: object) -> UnknownTokenizer:
    return UnknownTokenizer(
        f"{header.path} has the tokenizer.ggml.{key} {value!a:.100}, which is not implemented: "
        "give --tokenizer"
    )
