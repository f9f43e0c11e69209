"""From a request's parameters and ids to the picks that choose its next tokens.

All of it is a function of the ids, and what is remembered only saves time. So a request can resume
anywhere, and a drafted position is sampled exactly as it would have been on its own.
"""

import hashlib
import struct
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from logitline_protocol.lines import Params
from logitline_worker.kernels.picks import EDIT
from logitline_worker.sampling.grammar import Grammar
from logitline_worker.sampling.pick import Draw, Pick, Report, SlotError
from logitline_worker.sampling.processors import BoundProcessor

_FLOAT32 = np.finfo(np.float32)


class Sampler:
    def __init__(
        self,
        params: Params,
        prompt: list[int],
        vocabulary: int,
        grammar: Grammar | None = None,
        processor: BoundProcessor | None = None,
    ) -> None:
        self._params, self._prompt, self._grammar, self._processor = params, prompt, grammar, processor
        self._report = None if params.logprobs is None else Report(params.mode, params.logprobs, params.ids)
        self._allowed = _bits_of(params.allowed, vocabulary) if params.allowed else None
        self._counts_output = (
            params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
        )
        self._repetition = min(max(params.repetition_penalty, float(_FLOAT32.tiny)), float(_FLOAT32.max))
        self._hash = hashlib.blake2b(struct.pack("<QQ", params.seed % 2**64, params.choice), digest_size=8)
        self._hashed = 0

    def picks(self, ids: list[int], draft: list[int]) -> list[Pick]:
        """One for the token after `ids`, which only ever grow, and one after each viable drafted token."""
        self._hash.update(_packed(ids[self._hashed :]))
        self._hashed = len(ids)
        running = self._hash.copy()
        output = ids[len(self._prompt) :]
        draws = [self._draw(output, running.digest())]
        # A processor would be shown ids that never come about.
        for token in () if self._processor else draft:
            mask = draws[-1].mask
            if token in self._params.stop_ids or not (mask is None or mask[token // 32] >> token % 32 & 1):
                break
            running.update(_packed([token]))
            output = [*output, token]
            try:
                draws.append(self._draw(output, running.digest()))
            except SlotError:  # a dead end, which the real output may never reach
                break
        return [Pick(draw, self._report, self._params.temperature) for draw in draws]

    def _draw(self, output: list[int], digest: bytes) -> Draw:
        mask = self._allowed
        if self._grammar:
            mask = self._grammar.mask(output) if mask is None else self._grammar.mask(output) & mask
        processor = partial(self._processor, self._prompt, output) if self._processor else None
        return Draw(self._params, int.from_bytes(digest, "little"), self._edits(output), mask, processor)

    def _edits(self, output: list[int]) -> NDArray[Any] | None:
        """Repetition counts prompt and output; frequency and presence count the output alone."""
        params = self._params
        too_early = params.stop_ids and len(output) < params.min_tokens
        if not (too_early or self._counts_output):
            return self._standing_edits if params.bias else None
        edits = self._standing_edits.copy()
        if self._counts_output:
            said, counts = np.unique(np.array(output, np.int64), return_counts=True)
            edits, places = _including(edits, said)
            edits["repetition"][places] = self._repetition
            edits["penalty"][places] = _finite(counts * params.frequency_penalty + params.presence_penalty)
        if too_early:
            edits, places = _including(edits, np.unique(params.stop_ids))
            edits["penalty"][places] = np.inf
        return edits

    @cached_property
    def _standing_edits(self) -> NDArray[Any]:
        """Those that do not depend on the output."""
        params = self._params
        bias = np.array(sorted(params.bias)).reshape(-1, 2)
        edits, _ = _including(np.empty(0, EDIT), bias[:, 0])
        edits["bias"] = _finite(bias[:, 1])
        if params.repetition_penalty != 1:
            edits, places = _including(edits, np.unique(self._prompt))
            edits["repetition"][places] = self._repetition
        return edits


def _including(edits: NDArray[Any], ids: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """`edits` with a neutral one for each id that had none, and the places of the ids. Both are sorted."""
    absent = np.setdiff1d(ids, edits["id"], assume_unique=True)
    if len(absent):
        added = np.zeros(len(absent), EDIT)
        added["id"], added["repetition"] = absent, 1
        edits = np.insert(edits, edits["id"].searchsorted(absent), added)
    return edits, edits["id"].searchsorted(ids)


def _packed(ids: list[int]) -> bytes:
    return struct.pack(f"<{len(ids)}I", *ids)


def _finite(values: Any) -> Any:
    return np.clip(values, float(_FLOAT32.min), float(_FLOAT32.max))


def _bits_of(ids: tuple[int, ...], vocabulary: int) -> NDArray[np.int32]:
    flags = np.zeros(vocabulary + -vocabulary % 32, np.bool_)
    flags[list(ids)] = True
    return np.packbits(flags, bitorder="little").view(np.int32)
