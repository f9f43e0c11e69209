"""The table of rotary angles, from IEEE arithmetic alone so that it is the same on every machine."""

import math
from decimal import Decimal

import numpy as np
import torch
from numpy.typing import NDArray

from logitline_worker.model.config import Rope

_CHUNK = 1024  # positions at a time, which keeps the float64 temporaries small
_TERMS = 12


def rotary_table(rope: Rope, head_size: int, positions: int) -> torch.Tensor:
    """[positions, head_size]: cosines, then sines.

    Frequencies and angles are rounded to float32, because that is what the models were trained with.
    """
    frequencies = _frequencies(rope, head_size)
    table = np.empty((positions, 2, head_size // 2), np.float32)
    for start in range(0, positions, _CHUNK):
        part = table[start : start + _CHUNK]
        angles = np.arange(start, start + len(part), dtype=np.float32)[:, None] * frequencies
        part[:, 0], part[:, 1] = _cosine_and_sine(angles.astype(np.float64))
    return torch.from_numpy(table).flatten(1)


def _frequencies(rope: Rope, head_size: int) -> NDArray[np.float32]:
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / head_size
    powers = [float(Decimal(rope.rope_theta) ** Decimal(float(exponent))) for exponent in exponents]
    frequencies = (1 / np.array(powers, np.float32)).astype(np.float32)
    if rope.rope_type == "default":
        return frequencies
    if rope.rope_type == "linear":
        return (frequencies / rope.factor).astype(np.float32)
    # Llama 3 keeps the waves that fit the original context often, slows the others, and blends between.
    turns = rope.original_max_position_embeddings / (2 * math.pi / frequencies)
    kept = np.clip((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor), 0, 1)
    return np.asarray((1 - kept) * frequencies / rope.factor + kept * frequencies, np.float32)


def _cosine_and_sine(angles: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Taylor series on [-pi, pi]."""
    angles = angles - np.rint(angles / math.tau) * math.tau
    squares = angles * angles
    cosine = sine = np.ones_like(angles)
    for term in range(2 * _TERMS, 0, -2):
        cosine = 1 - cosine * squares / (term * (term - 1))
        sine = 1 - sine * squares / (term * (term + 1))
    return cosine, sine * angles
