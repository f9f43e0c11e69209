"""The two shapes of `prompt_logprobs`: vLLM's entries, and packed arrays for distillation."""

import math
import struct
from collections.abc import Sequence

from msgspec import Struct

from logitline.core.scores import ScoreTable
from logitline.core.vocabulary import Labels
from logitline.dialects.replies.deferred import binary, listed


class PromptEntry(Struct, gc=False):
    logprob: float
    rank: int | None  # not known for a named id outside the top k
    decoded_token: str


PromptEntries = list[dict[int, PromptEntry] | None]


class PackedLogprobs(Struct):
    """Little-endian arrays in base64. Row i belongs to prompt token i + 1."""

    rows: int
    k: int
    logprobs: bytes  # float32 [rows]
    ranks: bytes  # int32 [rows]
    top_ids: bytes  # int32 [rows, k]; -1 where fewer than k tokens are possible
    top_logprobs: bytes  # float32 [rows, k]; -inf there
    named_logprobs: bytes  # float32 [rows, len(logprob_token_ids)]


def entries(ids: Sequence[int], table: ScoreTable, k: int, labels: Labels) -> PromptEntries:
    def rows(some: range) -> PromptEntries:
        # An aborted request was not scored to its end.
        return [
            ranked(token, table, position - 1, k, labels) if 0 < position <= len(table) else None
            for position, token in zip(some, ids[some.start : some.stop], strict=True)
        ]

    return listed(len(ids), 2 * (1 + k + len(table.named_ids)), rows)


def ranked(token: int, table: ScoreTable, at: int, k: int, labels: Labels) -> dict[int, PromptEntry]:
    """The token itself, then the top k, then the named ids."""
    row = {token: PromptEntry(table.logprobs[at], table.ranks[at], labels[token])}
    rank, better = 0, math.inf
    for place, (other, logprob) in enumerate(zip(*table.top(at, k), strict=True), 1):
        if logprob < better:
            rank, better = place, logprob
        if other != token:
            row[other] = PromptEntry(logprob, rank, labels[other])
    for other, logprob in zip(*table.named(at), strict=True):
        row.setdefault(other, PromptEntry(logprob, None, labels[other]))
    return row


def packed(table: ScoreTable, k: int) -> PackedLogprobs:
    rows, named = len(table), len(table.named_ids)

    def flat(code: str, values: Sequence[float], width: int) -> bytes:
        return binary(rows, width, lambda some: _pack(code, values[some.start * width : some.stop * width]))

    def top(code: str, part: int, filler: float) -> bytes:
        def pack(some: range) -> bytes:
            found = (table.top(at, k)[part] for at in some)
            return b"".join([_pack(code, row) + _pack(code, [filler]) * (k - len(row)) for row in found])

        return binary(rows, k + 1, pack)

    return PackedLogprobs(
        rows=rows,
        k=k,
        logprobs=flat("f", table.logprobs, 1),
        ranks=flat("i", table.ranks, 1),
        top_ids=top("i", 0, -1),
        top_logprobs=top("f", 1, -math.inf),
        named_logprobs=flat("f", table.named_logprobs, named),
    )


def _pack(code: str, values: Sequence[float]) -> bytes:
    return struct.pack(f"<{len(values)}{code}", *values)
