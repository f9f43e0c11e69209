"""The two shapes of `prompt_logprobs`: vLLM's entries, and packed arrays for distillation."""

import math
import struct
from collections.abc import Sequence

from msgspec import Struct

from logitline.core.vocabulary import Labels
from logitline_protocol.lines import Scores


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


def entries(ids: list[int], prompt_scores: list[Scores], k: int, labels: Labels) -> PromptEntries:
    rows: PromptEntries = [None]
    for token, scores in zip(ids[1:], prompt_scores, strict=False):
        row = {token: PromptEntry(scores.logprob, scores.rank, labels[token])}
        rank, better = 0, math.inf
        for place, other, logprob in zip(range(1, k + 1), scores.top_ids, scores.top_logprobs, strict=False):
            if logprob < better:
                rank, better = place, logprob
            if other != token:
                row[other] = PromptEntry(logprob, rank, labels[other])
        for other, logprob in zip(scores.named_ids, scores.named_logprobs, strict=True):
            row.setdefault(other, PromptEntry(logprob, None, labels[other]))
        rows.append(row)
    return rows + [None] * (len(ids) - len(rows))  # an aborted request was not scored to its end


def packed(prompt_scores: list[Scores], k: int) -> PackedLogprobs:
    return PackedLogprobs(
        rows=len(prompt_scores),
        k=k,
        logprobs=_pack("f", [scores.logprob for scores in prompt_scores]),
        ranks=_pack("i", [scores.rank for scores in prompt_scores]),
        top_ids=b"".join(_pack("i", _fitted(scores.top_ids, k, -1)) for scores in prompt_scores),
        top_logprobs=b"".join(
            _pack("f", _fitted(scores.top_logprobs, k, -math.inf)) for scores in prompt_scores
        ),
        named_logprobs=b"".join(_pack("f", scores.named_logprobs) for scores in prompt_scores),
    )


def _fitted(values: Sequence[float], k: int, filler: float) -> Sequence[float]:
    return values if len(values) == k else [*values[:k], *[filler] * (k - len(values))]


def _pack(code: str, values: Sequence[float]) -> bytes:
    return struct.pack(f"<{len(values)}{code}", *values)
