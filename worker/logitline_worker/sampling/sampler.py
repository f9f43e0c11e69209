"""From a request's parameters and ids to the picks that choose its next tokens.

All of it is a function of the ids, and what is remembered only saves time. So a request can resume
anywhere, and a drafted position is sampled exactly as it would have been on its own.
"""

import hashlib
import struct
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from logitline_protocol.lines import Params
from logitline_worker.kernels.picks import EDIT
from logitline_worker.sampling.grammar import Grammar
from logitline_worker.sampling.pick import Draw, Pick, Report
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
        self._repeated = np.unique(prompt) if params.repetition_penalty != 1 else np.empty(0, np.int64)
        self._hash = hashlib.blake2b(struct.pack("<QQ", params.seed % 2**64, params.choice), digest_size=8)
        self._hashed = 0

    def picks(self, ids: list[int], draft: list[int]) -> list[Pick]:
        """One for the token after `ids`, which only ever grow, and one after each drafted token."""
        self._hash.update(_packed(ids[self._hashed :]))
        self._hashed = len(ids)
        running = self._hash.copy()
        output = ids[len(self._prompt) :]
        picks = [self._pick(output, running.digest())]
        for token in draft:
            running.update(_packed([token]))
            output = [*output, token]
            picks.append(self._pick(output, running.digest()))
        return picks

    def viable(self, ids: list[int], draft: list[int]) -> list[int]:
        """The start of a draft that is worth trying."""
        if self._processor:
            return []  # it would be shown ids that never come about
        return self._grammar.viable(ids[len(self._prompt) :], draft) if self._grammar else draft

    def _pick(self, output: list[int], digest: bytes) -> Pick:
        mask = self._allowed
        if self._grammar:
            mask = self._grammar.mask(output) if mask is None else self._grammar.mask(output) & mask
        processor = partial(self._processor, self._prompt, output) if self._processor else None
        draw = Draw(self._params, int.from_bytes(digest, "little"), self._edits(output), mask, processor)
        return Pick(draw, self._report, self._params.temperature)

    def _edits(self, output: list[int]) -> NDArray[Any] | None:
        """Repetition counts prompt and output; frequency and presence count the output alone."""
        params = self._params
        too_early = params.stop_ids if len(output) < params.min_tokens else ()
        if not (params.bias or too_early or self._counts_output):
            return None
        said, counts = np.unique(
            np.array(output if self._counts_output else [], np.int64), return_counts=True
        )
        biased = np.array([token for token, _ in params.bias], np.int64)
        ids = np.unique(np.concatenate([said, self._repeated, biased, np.array(too_early, np.int64)]))
        edits = np.zeros(len(ids), EDIT)
        edits["id"], edits["repetition"] = ids, 1
        edits["bias"][ids.searchsorted(biased)] = _finite([bias for _, bias in params.bias])
        for seen in said, self._repeated:
            edits["repetition"][ids.searchsorted(seen)] = _finite(
                max(params.repetition_penalty, _FLOAT32.tiny)
            )
        edits["penalty"][ids.searchsorted(said)] = _finite(
            counts * params.frequency_penalty + params.presence_penalty
        )
        edits["penalty"][ids.searchsorted(too_early)] = np.inf
        return edits


def _packed(ids: list[int]) -> bytes:
    return struct.pack(f"<{len(ids)}I", *ids)


def _finite(values: Any) -> Any:
    return np.clip(values, float(_FLOAT32.min), float(_FLOAT32.max))


def _bits_of(ids: tuple[int, ...], vocabulary: int) -> NDArray[np.int32]:
    flags = np.zeros(vocabulary + -vocabulary % 32, np.bool_)
    flags[list(ids)] = True
    return np.packbits(flags, bitorder="little").view(np.int32)
