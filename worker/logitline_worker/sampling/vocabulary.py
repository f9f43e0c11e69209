"""What the worker knows of tokens: their text, and sets of them as bits."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from logitline_protocol.lines import Specials
from logitline_protocol.vocabulary import token_bytes
from logitline_worker.sampling.pick import SlotError

Mask = NDArray[np.int32]  # id i is bit i % 32 of word i // 32


class Vocabulary:
    """It is read on first use, since few requests need it."""

    def __init__(self, tokenizer_json: str, size: int) -> None:
        self._json, self._size = tokenizer_json, size

    @cached_property
    def spelled(self) -> dict[Specials, list[bytes]]:
        """What each id adds to a reply's text, for each way to treat special tokens."""
        whole = token_bytes(self._tokenizer)
        whole += [b""] * (self._size - len(whole))
        plain = whole.copy()
        for token in self.specials.values():
            plain[token] = b""
        return {"skip": plain, "spell": whole}

    @cached_property
    def specials(self) -> dict[str, int]:
        added = self._tokenizer.get_added_tokens_decoder()
        return {entry.content: token for token, entry in added.items() if entry.special}

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        try:
            tokenizer: Tokenizer = Tokenizer.from_str(self._json)
        except Exception as error:  # tokenizers raises nothing more specific
            raise SlotError("invalid", f"the model's tokenizer.json cannot be read: {error}") from None
        return tokenizer


def bits_of(ids: Sequence[int], size: int, *, inverted: bool = False) -> Mask:
    flags = np.zeros(size + -size % 32, np.bool_)
    flags[:size] = inverted
    flags[list(ids)] = not inverted
    return np.packbits(flags, bitorder="little").view(np.int32)
