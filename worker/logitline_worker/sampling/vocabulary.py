"""What the worker knows of tokens: their text, and sets of them as bits."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from logitline_protocol.lines import Specials
from logitline_worker.sampling.pick import SlotError
from logitline_worker.sampling.spelling import Spelling, read_spelling

Mask = NDArray[np.int32]  # id i is bit i % 32 of word i // 32


class Vocabulary:
    """It is read on first use, since few requests need it."""

    def __init__(self, tokenizer_json: str, size: int) -> None:
        self._json, self._size = tokenizer_json, size

    @property
    def spelled(self) -> dict[Specials, list[bytes]]:
        return self._spelling.texts

    @property
    def specials(self) -> dict[str, int]:
        return self._spelling.specials

    @cached_property
    def _spelling(self) -> Spelling:
        try:
            return read_spelling(self._json, self._size)
        except ValueError as error:
            raise SlotError("invalid", str(error)) from None


def bits_of(ids: Sequence[int], size: int, *, inverted: bool = False) -> Mask:
    flags = np.zeros(size + -size % 32, np.bool_)
    flags[:size] = inverted
    flags[list(ids)] = not inverted
    return np.packbits(flags, bitorder="little").view(np.int32)
