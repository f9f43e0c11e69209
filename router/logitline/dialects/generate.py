"""POST /generate and Engine.generate: SGLang's dialect."""

import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import Literal

from msgspec import Struct

from logitline.core import Service
from logitline.core.request import Delta, Fields, Finish
from logitline.core.scores import ScoreTable
from logitline.core.serving import Serving
from logitline.dialects.call import Call
from logitline.dialects.experts import ExpertLog
from logitline.dialects.generate_body import GenerateBody, read_rows
from logitline.dialects.parts import listed
from logitline.fleet import Segment
from logitline_protocol.lines import Mode

Entry = tuple[float | None, int, str | None]
Rows = list[list[Entry] | None]


class FinishReason(Struct, omit_defaults=True):
    type: Literal["stop", "length", "abort"]
    matched: str | int | None = None
    length: int | None = None


class MetaInfo(Struct, kw_only=True, omit_defaults=True):
    id: str
    finish_reason: FinishReason | None
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    cache_miss_count: int
    e2e_latency: float
    weight_version: str
    weight_versions: list[Segment]
    system_fingerprint: str
    seed: int
    logprobs_mode: Mode
    input_token_logprobs: list[Entry] | None = None
    output_token_logprobs: list[Entry] | None = None
    input_top_logprobs: Rows | None = None
    output_top_logprobs: Rows | None = None
    input_token_ids_logprobs: Rows | None = None
    output_token_ids_logprobs: Rows | None = None
    routed_experts: bytes | None = None
    routed_experts_start_len: int = 0


class Generated(Struct, omit_defaults=True):
    text: str
    output_ids: list[int]
    meta_info: MetaInfo
    index: int | None = None  # in the stream of a batch


class _Progress(Struct):
    """All of one choice so far, since every chunk repeats it."""

    prompt_scores: ScoreTable
    scores: ScoreTable
    ids: Sequence[int]
    text: str


class GenerateCall(Call):
    schema = GenerateBody
    reply_schema = Generated | list[Generated]

    def __init__(self, service: Service, body: GenerateBody) -> None:
        rows = read_rows(service, body)
        self.stream = body.stream
        self.request = service.make_request([row.item for row in rows], body.fields())
        self.listed = body.is_batch() or rows[0].item.n > 1
        self._rows = rows
        self._labels = service.tokenizer.vocabulary.labels if body.return_text_in_logprobs else None
        self._experts = ExpertLog(service.declared.routing)
        self._started = time.monotonic()
        self._progress: dict[int, _Progress] = {}

    @staticmethod
    def fields(body: GenerateBody) -> Fields:
        return body.fields()

    def reply(self, deltas: list[Delta], serving: Serving) -> Generated | list[Generated]:
        if not self.listed:
            return self._render(deltas[0], serving)
        return self._each(deltas, lambda delta: self._render(delta, serving))

    def chunks(self, deltas: list[Delta], serving: Serving) -> Iterator[Generated]:
        for delta in deltas:
            chunk = self._render(delta, serving)
            chunk.index = delta.choice if self.listed else None
            yield chunk

    def _advance(self, delta: Delta) -> _Progress:
        if delta.prompt_scores is not None:
            progress = _Progress(delta.prompt_scores, delta.scores, delta.ids, delta.text)
        else:
            progress = self._progress.pop(delta.choice)
            progress.text += delta.text
            progress.ids = array("i", [*progress.ids, *delta.ids])
            if delta.scores:
                progress.scores.extend(delta.scores)
        if delta.finish is None:
            self._progress[delta.choice] = progress
        return progress

    def _render(self, delta: Delta, serving: Serving) -> Generated:
        row, progress = self._rows[delta.item], self._advance(delta)
        params, output = row.item.params, list(progress.ids)
        finish = delta.finish
        meta = MetaInfo(
            id=row.item.name,
            finish_reason=_finish_reason(finish, len(progress.ids)) if finish else None,
            prompt_tokens=len(row.item.ids),
            completion_tokens=len(progress.ids),
            cached_tokens=finish.cached if finish else 0,
            cache_miss_count=finish.compiled if finish else 0,
            e2e_latency=time.monotonic() - self._started,
            weight_version=serving.weight_version,
            weight_versions=serving.versions(delta.choice),
            system_fingerprint=serving.fingerprint_of(delta.item),
            seed=row.seed,
            logprobs_mode=params.mode,
        )
        if routing := self._experts.take(delta, row.item):
            meta.routed_experts, meta.routed_experts_start_len = routing.as_int32(), routing.start
        if params.logprobs is not None:
            prompt = list(row.item.ids[row.logprob_start :])
            before, after = (prompt, 1, progress.prompt_scores), (output, 0, progress.scores)
            meta.input_token_logprobs, meta.output_token_logprobs = (
                self._chosen(*before),
                self._chosen(*after),
            )
            if k := params.logprobs:

                def top(table: ScoreTable, at: int) -> tuple[Sequence[int], Sequence[float]]:
                    return table.top(at, k)

                meta.input_top_logprobs = self._lists(*before, top)
                meta.output_top_logprobs = self._lists(*after, top)
            if params.ids:
                meta.input_token_ids_logprobs = self._lists(*before, ScoreTable.named)
                meta.output_token_ids_logprobs = self._lists(*after, ScoreTable.named)
        return Generated(progress.text, output, meta)

    # In these two, the table starts at `ids[first]`, and after an abort it may end early.

    def _chosen(self, ids: list[int], first: int, table: ScoreTable) -> list[Entry]:
        logprobs = [*[None] * first, *table.logprobs, *[None] * (len(ids) - first - len(table))]
        return self._entries(ids, logprobs)

    def _lists(
        self,
        ids: list[int],
        first: int,
        table: ScoreTable,
        read: Callable[[ScoreTable, int], tuple[Sequence[int], Sequence[float]]],
    ) -> Rows:
        scored = range(first, first + len(table))

        def rows(some: range) -> Rows:
            return [self._entries(*read(table, at - first)) or None if at in scored else None for at in some]

        return listed(len(ids), self.request.width, rows)

    def _entries(self, ids: Sequence[int], logprobs: Sequence[float | None]) -> list[Entry]:
        texts = repeat(None) if self._labels is None else map(self._labels.__getitem__, ids)
        return list(zip(logprobs, ids, texts, strict=False))


def _finish_reason(finish: Finish, length: int) -> FinishReason:
    return FinishReason(finish.reason, finish.matched, length if finish.reason == "length" else None)
