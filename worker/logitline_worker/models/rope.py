"""A config's rotary parameters, and their frequencies, which come out the same on every machine.

Powers and logarithms are Decimal's, since those of a C library differ in their last bit.
"""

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

_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
_STRETCHED = ("llama3", "yarn", "longrope")  # from an original context

Floats = NDArray[np.floating[Any]]  # float32 throughout, as in transformers


class Rope(Struct, frozen=True):
    """There is no mrope_section: in text, all the sections have the same position."""

    rope_theta: Positive
    rope_type: str = "default"
    factor: Positive = 1.0
    original_max_position_embeddings: Count = 8192
    partial_rotary_factor: Positive = 1.0
    attention_factor: Positive | None = None
    # Llama 3
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    # YaRN
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True
    # LongRoPE, of whose two lists only the one in use is kept
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()
    # GGUF's, one for each frequency, in place of what Llama 3's and the proportional type do
    divisors: tuple[Positive, ...] = ()

    @classmethod
    def read(cls, given: dict[str, Any], context: int, original: int | None, **defaults: Any) -> "Rope":
        """`context` and `original` are the config's own max_position_embeddings and original_ of it."""
        refuse_options(given)
        if any(isinstance(value, dict) for value in given.values()):
            raise LoadError("rope_parameters by layer type are not implemented for this architecture")
        defaults |= {"rope_type": given.get("type", "default"), "original_max_position_embeddings": context}
        stated = {key: value for key, value in given.items() if value is not None}
        rope = msgspec.convert(defaults | stated, cls)
        if rope.rope_type not in _TYPES:
            raise LoadError(
                f"rope_type {rope.rope_type!r:.100} is not implemented; these are: {', '.join(_TYPES)}"
            )
        if rope.partial_rotary_factor > 1:
            raise LoadError("config.json needs a partial_rotary_factor of at most 1")
        if original and rope.rope_type in _STRETCHED:
            rope = msgspec.structs.replace(rope, original_max_position_embeddings=original)
        if rope.rope_type in ("yarn", "longrope") and "factor" not in stated:
            rope = msgspec.structs.replace(rope, factor=context / rope.original_max_position_embeddings)
        return rope

    def up_to(self, context: int) -> "Rope":
        """transformers picks LongRoPE's list by a request's length. Here it is by the longest one served."""
        if context > self.original_max_position_embeddings:
            return msgspec.structs.replace(self, short_factor=())
        return msgspec.structs.replace(self, long_factor=())

    def describe(self) -> dict[str, Any]:
        """A value at its default is left out, whether or not a config spells it out."""
        fields = msgspec.structs.fields(self)
        return {f.name: getattr(self, f.name) for f in fields if getattr(self, f.name) != f.default}

    def rotary(self, head_size: int) -> Rotary:
        try:
            with np.errstate(divide="raise", over="raise", invalid="raise"):
                frequencies = self._frequencies(head_size).astype(np.float32)
                frequencies /= np.array(self.divisors or 1, np.float32)
            magnitude = self._magnitude()
        except (ArithmeticError, ValueError):
            frequencies, magnitude = np.empty(0, np.float32), math.nan
        if not (len(frequencies) and np.isfinite([*frequencies, magnitude]).all()):
            raise LoadError("config.json has rope parameters that give no finite frequencies")
        return Rotary(head_size, tuple(frequencies.tolist()), magnitude)

    def _frequencies(self, head_size: int) -> Floats:
        turned = int(head_size * self.partial_rotary_factor)
        powers = self._powers(head_size if self.rope_type == "proportional" else turned)
        match self.rope_type:
            case "linear":
                return 1 / powers / self.factor
            case "proportional":
                return 1 / powers / self.factor * (np.arange(len(powers)) < turned // 2)
            case "llama3":
                return self._llama3(1 / powers)
            case "yarn":
                kept = 1 - self._yarn_ramp(turned)
                return 1 / (self.factor * powers) * (1 - kept) + 1 / powers * kept
            case "longrope":
                if len(factors := self.short_factor or self.long_factor) != len(powers):
                    raise LoadError(f"config.json needs {len(powers)} values in short_factor and long_factor")
                return 1 / (np.array(factors, np.float32) * powers)
        return 1 / powers

    def _powers(self, dimensions: int) -> Floats:
        exponents = np.arange(0, dimensions, 2, dtype=np.float32) / dimensions
        powers = [float(Decimal(self.rope_theta) ** Decimal(float(exponent))) for exponent in exponents]
        return np.array(powers, np.float32)

    def _llama3(self, frequencies: Floats) -> Floats:
        """Keeps the waves that fit the original context often, slows the others, and blends between."""
        turns = self.original_max_position_embeddings / (2 * math.pi / frequencies)
        with np.errstate(divide="ignore"):  # equal factors make a step
            ramp = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        kept = np.clip(ramp, 0, 1)
        return np.asarray((1 - kept) * frequencies / self.factor + kept * frequencies, np.float32)

    def _yarn_ramp(self, dimensions: int) -> Floats:
        """How far each wave is slowed: from 0 if it fits the original context beta_fast times, to 1."""
        low, high = (
            dimensions
            * _log(self.original_max_position_embeddings / (turns * math.tau))
            / (2 * _log(self.rope_theta))
            for turns in (self.beta_fast or 32, self.beta_slow or 1)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, dimensions - 1)
        return np.clip((np.arange(dimensions // 2, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)

    def _magnitude(self) -> float:
        if self.rope_type not in ("yarn", "longrope"):
            return 1.0
        if self.attention_factor:
            return self.attention_factor
        stretch = _log(max(self.factor, 1))
        if self.rope_type == "longrope":
            return math.sqrt(1 + stretch / _log(self.original_max_position_embeddings))
        if self.mscale and self.mscale_all_dim:
            return (0.1 * self.mscale * stretch + 1) / (0.1 * self.mscale_all_dim * stretch + 1)
        return 0.1 * stretch + 1


def of_layer_type(
    parameters: dict[str, Any] | None, scaling: dict[str, Any] | None, *, sliding: bool
) -> dict[str, Any]:
    """For a family whose two types of layer have a rope each. The older rope_scaling is the full layers'."""
    by_type = parameters or {}
    if not all(isinstance(each, dict | None) for each in by_type.values()):
        raise LoadError("config.json needs its rope_parameters by layer type")
    own = by_type.get("sliding_attention" if sliding else "full_attention") or {}
    given: dict[str, Any] = {"rope_type": own.get("type", "default")} | own
    if not sliding:
        given |= scaling or {}
    if given.get("truncate") is False:  # which transformers would pass over
        raise LoadError("config.json sets truncate for a type of layer, which is not implemented")
    return given


def _log(x: float) -> float:
    return float(Decimal(x).ln())
