"""POST /generate and Engine.generate: SGLang's dialect."""

import time
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from logitline.core import Service
from logitline.core.generation import Generation
from logitline.core.request import Delta, Fields, Finish
from logitline.dialects.call import SMALL_REPLY, Call
from logitline.dialects.generate_body import GenerateBody, Row, read_rows
from logitline_protocol.lines import Mode, Scores

Entry = tuple[float | None, int, str | None]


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
    system_fingerprint: str
    seed: int
    logprobs_mode: Mode
    input_token_logprobs: list[Entry] | None = None
    output_token_logprobs: list[Entry] | None = None
    input_top_logprobs: list[list[Entry] | None] | None = None
    output_top_logprobs: list[list[Entry] | None] | None = None
    input_token_ids_logprobs: list[list[Entry] | None] | None = None
    output_token_ids_logprobs: list[list[Entry] | None] | None = None


class Generated(Struct, omit_defaults=True):
    text: str
    output_ids: list[int]
    meta_info: MetaInfo
    index: int | None = None  # in the stream of a batch


class _Entries(Struct):
    """The logprobs of a run of positions."""

    chosen: list[Entry] = []
    top: list[list[Entry] | None] = []
    named: list[list[Entry] | None] = []


class _Progress(Struct):
    """All of one choice so far, since every chunk repeats it."""

    input: _Entries
    output: _Entries
    ids: list[int] = []
    text: str = ""


class GenerateCall(Call):
    schema = GenerateBody
    reply_schema = Generated | list[Generated]

    def __init__(self, service: Service, body: GenerateBody) -> None:
        service.check_model(body.model)
        rows = read_rows(service, body)
        self.stream = body.stream
        self.request = service.plan([row.item for row in rows], body.fields())
        self.listed = body.is_batch() or rows[0].item.n > 1
        self._rows = rows
        self._labels = service.tokenizer.vocabulary.labels if body.return_text_in_logprobs else None
        self._started = time.monotonic()
        self._progress: dict[int, _Progress] = {}

    @staticmethod
    def fields(body: GenerateBody) -> Fields:
        return body.fields()

    def reply(self, deltas: list[Delta], generation: Generation) -> Generated | list[Generated]:
        results = [self._advance(delta, generation) for delta in deltas]
        return results if self.listed else results[0]

    def chunks(self, deltas: list[Delta], generation: Generation) -> Sequence[Generated]:
        chunks = [self._advance(delta, generation) for delta in deltas]
        if self.listed:
            for chunk, delta in zip(chunks, deltas, strict=True):
                chunk.index = delta.choice
        return chunks

    def is_large(self, deltas: list[Delta]) -> bool:
        # A later chunk repeats the prompt's logprobs.
        repeated = (self._progress.get(delta.choice) for delta in deltas)
        positions = sum(len(past.ids) + len(past.input.chosen) for past in repeated if past)
        return positions * (self.request.width + 1) > SMALL_REPLY or super().is_large(deltas)

    def _advance(self, delta: Delta, generation: Generation) -> Generated:
        row = self._rows[delta.item]
        params = row.item.params
        if delta.prompt_scores is not None:
            self._progress[delta.choice] = _Progress(
                self._input_entries(row, delta.prompt_scores), _Entries()
            )
        progress = self._progress[delta.choice]
        progress.text += delta.text
        progress.ids += delta.ids
        finish = delta.finish
        meta = MetaInfo(
            id=row.item.name,
            finish_reason=_finish_reason(finish, len(progress.ids)) if finish else None,
            prompt_tokens=len(row.item.ids),
            completion_tokens=len(progress.ids),
            cached_tokens=finish.cached if finish else 0,
            cache_miss_count=finish.compiled if finish else 0,
            e2e_latency=time.monotonic() - self._started,
            weight_version=generation.weight_version,
            system_fingerprint=generation.fingerprint,
            seed=row.seed,
            logprobs_mode=params.mode,
        )
        if params.logprobs is not None:
            before, after = progress.input, progress.output
            self._extend(after, delta.ids, delta.scores)
            meta.input_token_logprobs, meta.output_token_logprobs = before.chosen, after.chosen
            if params.logprobs:
                meta.input_top_logprobs, meta.output_top_logprobs = before.top, after.top
            if params.ids:
                meta.input_token_ids_logprobs, meta.output_token_ids_logprobs = before.named, after.named
        return Generated(progress.text, progress.ids, meta)

    def _input_entries(self, row: Row, prompt_scores: list[Scores]) -> _Entries:
        entries = _Entries()
        if ids := row.item.ids[row.logprob_start :]:
            unscored = [None] * (len(ids) - 1 - len(prompt_scores))  # after an abort
            self._extend(entries, ids, [None, *prompt_scores, *unscored])
        return entries

    def _extend(self, entries: _Entries, ids: list[int], scores: Sequence[Scores | None]) -> None:
        for token, position in zip(ids, scores, strict=True):
            text = None if self._labels is None else self._labels[token]
            entries.chosen.append((position.logprob if position else None, token, text))
            entries.top.append(self._row(position.top_logprobs, position.top_ids) if position else None)
            entries.named.append(self._row(position.named_logprobs, position.named_ids) if position else None)

    def _row(self, logprobs: list[float], ids: list[int]) -> list[Entry] | None:
        if not ids:
            return None
        texts = [None] * len(ids) if self._labels is None else [self._labels[token] for token in ids]
        return list(zip(logprobs, ids, texts, strict=True))


def _finish_reason(finish: Finish, length: int) -> FinishReason:
    return FinishReason(finish.reason, finish.matched, length if finish.reason == "length" else None)
