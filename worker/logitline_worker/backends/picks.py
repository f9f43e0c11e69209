"""The flat form in which a back end is asked for tokens and logprobs, and the rules that it follows.

A pick with a `token` only reports on it. Any other first draws one from its `source` row:

1. Edits, each id at most once: x += bias; x = x / repetition if x > 0, else x * repetition; x -= penalty.
2. Ids whose bit in the mask is 0 become -inf.
3. z = (x - max) * inverse_temperature. Tokens are ordered by x, then by lower id.
4. Top-k keeps the first k. Top-p then keeps the shortest run whose weights floor(2^40 exp(z)) reach
   ceil(p * their total). Min-p then keeps x >= max + log(min_p) / inverse_temperature.
5. The draw is the first token if `greedy`, else the largest z - log(-log(1 - (h + 0.5) / 2^32)) in
   float64, where h = mix(mix(id + key_low) ^ key_high) in 32 bits. Ties go to the lower id.

The report is log-softmax of `row` as the model gave it (RAW), of that times inverse_temperature
(SCALED), or of z over the tokens kept (PROCESSED), which also give the ranks.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_TOP = 1024
DRAW = -1  # in `token`
NO_MASK = -1
SILENT, RAW, SCALED, PROCESSED = range(4)  # in `mode`
OK, NOT_FINITE, ALL_MASKED = range(3)  # in `status`; NOT_FINITE is a NaN or +inf
WEIGHT_BITS = 40

# mix(h): h ^= h >> 16; h *= MIX_FIRST; h ^= h >> 13; h *= MIX_SECOND; h ^= h >> 16 (MurmurHash3's finalizer)
MIX_FIRST, MIX_SECOND = 0x85EBCA6B, 0xC2B2AE35

PICK = np.dtype(
    [
        ("row", "i4"),
        ("source", "i4"),  # differs from `row` where a custom processor has written its result
        ("token", "i4"),
        ("mode", "i4"),
        ("top_start", "i4"),
        ("top_count", "i4"),
        ("named_start", "i4"),
        ("named_count", "i4"),
        ("edit_start", "i4"),
        ("edit_count", "i4"),
        ("mask", "i4"),
        ("key_low", "u4"),
        ("key_high", "u4"),
        ("inverse_temperature", "f4"),
        ("greedy", "i4"),
        ("top_k", "i4"),  # 0 is off
        ("top_p", "f8"),  # 1 is off
        ("min_p", "f8"),  # 0 is off
    ],
    align=True,
)
EDIT = np.dtype([("id", "i4"), ("bias", "f4"), ("repetition", "f4"), ("penalty", "f4")])
RESULT = np.dtype([("status", "i4"), ("token", "i4"), ("logprob", "f4"), ("rank", "i4")])
TOP = np.dtype([("id", "i4"), ("logprob", "f4"), ("rank", "i4")])


@dataclass(slots=True)
class PickTable:
    """No two picks that draw share a row."""

    picks: NDArray[Any]  # PICK
    edits: NDArray[Any]  # EDIT
    masks: NDArray[np.int32]  # [mask, ceil(vocabulary / 32)]; id i is bit i % 32 of word i // 32
    named_ids: NDArray[np.int32]
    top_total: int


@dataclass(slots=True)
class PickResults:
    results: NDArray[Any]  # RESULT
    top: NDArray[Any]  # TOP, best first; id -1 fills up where fewer tokens are above -inf
    named_logprobs: NDArray[np.float32]
