"""Rotary embedding. Its table comes from IEEE arithmetic alone, so that it is the same on every machine."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

_CHUNK = 1024  # positions at a time, which keeps the float64 temporaries small
_TERMS = 12


@dataclass(frozen=True)
class Rotary:
    """With n frequencies, a head's dimension i turns with i + n, and those from 2n on stay as they are."""

    head_size: int
    frequencies: tuple[float, ...]  # float32 values, in radians a position
    magnitude: float = 1.0

    def table(self, positions: int) -> torch.Tensor:
        """[positions, 2n]: cosines, then sines.

        Angles are rounded to float32, because that is what the models were trained with.
        """
        frequencies = np.array(self.frequencies, np.float32)
        table = np.empty((positions, 2, len(frequencies)), np.float32)
        for start in range(0, positions, _CHUNK):
            part = table[start : start + _CHUNK]
            angles = np.arange(start, start + len(part), dtype=np.float32)[:, None] * frequencies
            cosine, sine = _cosine_and_sine(angles.astype(np.float64))
            part[:, 0], part[:, 1] = cosine * self.magnitude, sine * self.magnitude
        return torch.from_numpy(table).flatten(1)


def _cosine_and_sine(angles: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Taylor series on [-pi, pi]."""
    angles = angles - np.rint(angles / math.tau) * math.tau
    squares = angles * angles
    cosine = sine = np.ones_like(angles)
    for term in range(2 * _TERMS, 0, -2):
        cosine = 1 - cosine * squares / (term * (term - 1))
        sine = 1 - sine * squares / (term * (term + 1))
    return cosine, sine * angles
