"""From a request's parameters and ids to the picks that choose its next tokens.

All of it is a function of the ids, and what is remembered only saves time. So a request can resume
anywhere, and a drafted position is sampled exactly as it would have been on its own.
"""

import hashlib
import struct
import sys
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from logitline_protocol.bans import Bans
from logitline_protocol.lines import Params
from logitline_protocol.shared import derived
from logitline_worker.backends.picks import EDIT
from logitline_worker.sampling.grammars.tasks import Grammar
from logitline_worker.sampling.pick import DenseBias, Draw, Pick, Report
from logitline_worker.sampling.processors import BoundProcessor
from logitline_worker.sampling.vocabulary import Mask, bits_of

# Rows cannot share edits, since a kernel keeps what each one overwrote. A larger bias is added as a vector.
_MOST_BIAS_EDITS = 512
_ID = struct.Struct("<I")
_FLOAT32 = np.finfo(np.float32)
_CONFIDENCE = Report("processed", 0, ())


class Sampler:
    def __init__(
        self,
        params: Params,
        prompt: list[int],
        vocabulary: int,
        grammar: Grammar | None = None,
        processor: BoundProcessor | None = None,
    ) -> None:
        self._params, self._prompt, self.grammar, self._processor = params, prompt, grammar, processor
        self._report = None if params.logprobs is None else Report(params.mode, params.logprobs, params.ids)
        self._allowed = derived(params.allowed, bits_of, vocabulary) if params.allowed else None
        self._stop_ids: frozenset[int] = derived(params.stop_ids, frozenset)
        held_back = params.stop_ids and params.min_tokens
        self._not_stopping = derived(params.stop_ids, _all_but, vocabulary) if held_back else None
        self._bans = derived(params.banned, Bans) if params.banned else None
        self._vocabulary = vocabulary
        dense = len(params.bias) > _MOST_BIAS_EDITS
        self._bias = derived(params.bias, _dense_bias, vocabulary) if dense else None
        self._counts_output = (
            params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
        )
        self._repetition = min(max(params.repetition_penalty, float(_FLOAT32.tiny)), float(_FLOAT32.max))
        self._hash = hashlib.blake2b(struct.pack("<QQ", params.seed % 2**64, params.choice), digest_size=8)
        self._hashed = 0
        # From this many ids on, its draws differ only in their keys.
        reads_output = grammar or processor or self._bans or self._counts_output
        self._uniform_from = sys.maxsize if reads_output else len(prompt) + params.min_tokens

    def prepare(self, ids: list[int], draft: list[int]) -> None:
        """Tell the grammar what `picks` will need."""
        if self.grammar:
            self.grammar.want(ids[len(self._prompt) :], [] if self._processor else draft)

    def picks(self, ids: list[int], draft: list[int]) -> list[Pick]:
        """One for the token after `ids`, which only ever grow, and one after each viable drafted token."""
        if not draft and len(ids) == self._hashed + 1 >= self._uniform_from:
            self._hash.update(_ID.pack(ids[-1]))
            self._hashed += 1
            params, key = self._params, int.from_bytes(self._hash.digest(), "little")
            edits = self._standing_edits if params.bias else None
            draw = Draw(params, key, edits, self._allowed, None, self._bias)
            return [Pick(draw, self._report, params.temperature)]
        running, output = self._hash_of(ids), ids[len(self._prompt) :]
        first, *later = self.grammar.masks() if self.grammar else [None] * (len(draft) + 1)
        draws = [self._draw(output, running.digest(), first)]
        # A processor would be shown ids that never come about.
        for token, next_mask in zip(() if self._processor else draft, later, strict=False):
            mask = draws[-1].mask
            if token in self._stop_ids or not (mask is None or mask[token // 32] >> token % 32 & 1):
                break
            running.update(_packed([token]))
            output = [*output, token]
            draws.append(self._draw(output, running.digest(), next_mask))
        return [Pick(draw, self._report, self._params.temperature) for draw in draws]

    def guess(self, ids: list[int], draft: list[int]) -> Pick:
        """For a draft model's logits: the draw after `draft`, with its noise and all but the grammar."""
        running = self._hash_of(ids)
        running.update(_packed(draft))
        draw = self._draw(ids[len(self._prompt) :] + draft, running.digest(), None)
        return Pick(draw, _CONFIDENCE, self._params.temperature)

    def _hash_of(self, ids: list[int]) -> hashlib.blake2b:
        self._hash.update(_packed(ids[self._hashed :]))
        self._hashed = len(ids)
        return self._hash.copy()

    def _draw(self, output: list[int], digest: bytes, mask: Mask | None) -> Draw:
        too_early = len(output) < self._params.min_tokens
        banned = self._bans.after(output) if self._bans else ()
        unbanned = (derived(ids, _all_but, self._vocabulary) for ids in banned)
        for other in (self._allowed, self._not_stopping if too_early else None, *unbanned):
            if other is not None:
                mask = other if mask is None else mask & other
        processor = partial(self._processor, self._prompt, output) if self._processor else None
        key = int.from_bytes(digest, "little")
        return Draw(self._params, key, self._edits(output), mask, processor, self._bias)

    def _edits(self, output: list[int]) -> NDArray[Any] | None:
        """Repetition counts prompt and output; frequency and presence count the output alone."""
        params = self._params
        if not self._counts_output:
            return self._standing_edits if params.bias else None
        said, counts = np.unique(np.array(output, np.int64), return_counts=True)
        edits, places = _including(self._standing_edits.copy(), said)
        edits["repetition"][places] = self._repetition
        edits["penalty"][places] = _finite(counts * params.frequency_penalty + params.presence_penalty)
        return edits

    @cached_property
    def _standing_edits(self) -> NDArray[Any]:
        """Those that do not depend on the output."""
        edits = derived(() if self._bias else self._params.bias, _bias_edits)
        if self._params.repetition_penalty != 1:
            edits, places = _including(edits.copy(), np.unique(self._prompt))
            edits["repetition"][places] = self._repetition
        return edits


def _bias_edits(bias: tuple[tuple[int, float], ...]) -> NDArray[Any]:
    pairs = np.array(sorted(bias)).reshape(-1, 2)
    edits, _ = _including(np.empty(0, EDIT), pairs[:, 0])
    edits["bias"] = _finite(pairs[:, 1])
    return edits


def _dense_bias(bias: tuple[tuple[int, float], ...], vocabulary: int) -> DenseBias:
    pairs = np.array(bias)
    values = np.full(vocabulary, -0.0, np.float32)  # adding it changes no number, not even a zero's sign
    values[pairs[:, 0].astype(np.intp)] = _finite(pairs[:, 1])
    return DenseBias(values)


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


def _all_but(ids: tuple[int, ...], vocabulary: int) -> Mask:
    return bits_of(ids, vocabulary, inverted=True)
