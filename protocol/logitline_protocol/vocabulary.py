"""The bytes that each token stands for, which decoding to text would lose for part of a character."""

import json
import re

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SENTENCEPIECE_SPACE = "\u2581"


def token_bytes(tokenizer: Tokenizer) -> list[bytes]:
    """Each id's own bytes, for byte-level and SentencePiece vocabularies. An unused id has none.

    A special token reads as its name, and a word's leading space is part of the token.
    """
    vocabulary = tokenizer.get_vocab(with_added_tokens=True)
    table = [b""] * (max(vocabulary.values()) + 1)
    byte_level = _is_byte_level(tokenizer)
    if byte_level:
        alphabet = _byte_level_alphabet()
        for piece, token in vocabulary.items():
            table[token] = piece.translate(alphabet).encode("latin-1", "replace")
    else:
        for piece, token in vocabulary.items():
            byte = _BYTE_TOKEN.fullmatch(piece)
            table[token] = (
                bytes.fromhex(byte[1]) if byte else piece.replace(_SENTENCEPIECE_SPACE, " ").encode()
            )
    for token, added in tokenizer.get_added_tokens_decoder().items():
        # Added tokens are stored as plain text, outside the byte-level alphabet.
        if byte_level or added.special:
            table[token] = added.content.encode()
    return table


def _is_byte_level(tokenizer: Tokenizer) -> bool:
    if tokenizer.decoder is None:
        return False
    decoder = json.loads(tokenizer.decoder.__getstate__())
    return any(step["type"] == "ByteLevel" for step in decoder.get("decoders", [decoder]))


def _byte_level_alphabet() -> dict[int, int]:
    """A visible Latin-1 character stands for itself; the other bytes, in order, start at U+0100."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    hidden = [byte for byte in range(256) if byte not in visible]
    return {0x100 + place: byte for place, byte in enumerate(hidden)}
