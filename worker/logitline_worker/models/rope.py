"""A config's rotary parameters, and their frequencies, which come out the same on every machine."""

import math
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from logitline_protocol.engine import LoadError
from logitline_worker.graph.rotary import Rotary
from logitline_worker.models.options import Count, Positive, refuse_options

_TYPES = ("default", "linear", "llama3")


class Rope(Struct, frozen=True, omit_defaults=True):
    rope_theta: Positive
    rope_type: str = "default"
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Count = 8192
    partial_rotary_factor: Positive = 1.0

    @classmethod
    def read(cls, given: dict[str, Any], **defaults: Any) -> "Rope":
        refuse_options(given)
        rope = msgspec.convert(defaults | {"rope_type": given.get("type", "default")} | given, cls)
        if rope.rope_type not in _TYPES:
            raise LoadError(
                f"rope_type {rope.rope_type!r:.100} is not implemented; these are: {', '.join(_TYPES)}"
            )
        if rope.partial_rotary_factor != 1:
            raise LoadError("config.json sets partial_rotary_factor, which is not implemented")
        return rope

    def rotary(self, head_size: int) -> Rotary:
        return Rotary(head_size, tuple(self._frequencies(head_size).tolist()))

    def _frequencies(self, dimensions: int) -> NDArray[np.float32]:
        exponents = np.arange(0, dimensions, 2, dtype=np.float32) / dimensions
        powers = [float(Decimal(self.rope_theta) ** Decimal(float(exponent))) for exponent in exponents]
        frequencies = (1 / np.array(powers, np.float32)).astype(np.float32)
        if self.rope_type == "default":
            return frequencies
        if self.rope_type == "linear":
            return (frequencies / self.factor).astype(np.float32)
        # Llama 3 keeps the waves that fit the original context often, slows the others, and blends between.
        turns = self.original_max_position_embeddings / (2 * math.pi / frequencies)
        kept = np.clip((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1)
        return np.asarray((1 - kept) * frequencies / self.factor + kept * frequencies, np.float32)
