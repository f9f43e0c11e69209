"""POST /generate and Engine.generate: SGLang's dialect."""

import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate, repeat
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict

from logitline.core import Service
from logitline.core.live import LiveBeams, Output
from logitline.core.request import Delta, Fields, Finish
from logitline.core.scores import ScoreTable
from logitline.core.serving import Serving
from logitline.dialects.call import Call
from logitline.dialects.replies.deferred import listed
from logitline.dialects.replies.experts import ExpertLog
from logitline.dialects.sglang.generate_body import GenerateBody, read_rows
from logitline.fleet import Segment
from logitline_protocol.lines import Mode, Params

Entry = tuple[float | None, int, str | None]
Rows = list[list[Entry] | None]


class FinishReason(Struct, omit_defaults=True):
    type: Literal["stop", "length", "abort"]
    matched: str | int | None = None
    length: int | None = None


class OutputInfo(Struct, kw_only=True, omit_defaults=True):
    finish_reason: FinishReason | None
    sequence_score: float | None = None  # these two are of a beam
    cumulative_logprob: float | None = None
    output_token_logprobs: list[Entry] | None = None
    output_top_logprobs: Rows | None = None
    output_token_ids_logprobs: Rows | None = None


class BeamResult(Struct):
    text: str
    output_ids: list[int]
    meta_info: OutputInfo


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
    sequence_score: float | None = None
    cumulative_logprob: float | None = None
    beam_results: list[BeamResult] | None = None


class Generated(Struct, omit_defaults=True):
    text: str
    output_ids: list[int]
    meta_info: MetaInfo
    index: int | None = None  # in the stream of a batch


class GenerateCall(Call):
    """A result is one sample, or one beam search, whose best beam stands where the sample would."""

    schema = GenerateBody
    reply_schema = Generated | list[Generated]

    def __init__(self, service: Service, body: GenerateBody) -> None:
        rows = read_rows(service, body)
        self.stream = body.stream
        self.request = service.make_request([row.item for row in rows], body.fields())
        self.listed = body.is_batch() or (rows[0].n > 1 and not rows[0].item.params.beams)
        self._rows = rows
        self._vocabulary = service.tokenizer.vocabulary
        self._labels = self._vocabulary.labels if body.return_text_in_logprobs else None
        self._experts = ExpertLog(service.declared.routing)
        self._started = time.monotonic()
        self._progress: dict[int, tuple[ScoreTable, Output]] = {}  # with the prompt's, as every chunk repeats
        self._searches: dict[int, LiveBeams] = {}

    @staticmethod
    def fields(body: GenerateBody) -> Fields:
        return body.fields()

    def reply(self, deltas: list[Delta], serving: Serving) -> Generated | list[Generated]:
        results = self._by_result(deltas)
        if not self.listed:
            return self._render(results[0], serving)
        size = max(len(self._rows[own[0].item].item.ids) + sum(len(d.ids) for d in own) for own in results)
        return listed(
            len(results),
            size * (self.request.width + 1),
            lambda some: [self._render(results[at], serving) for at in some],
        )

    def chunks(self, deltas: list[Delta], serving: Serving) -> Iterator[Generated]:
        for own in self._by_result(deltas):
            chunk = self._render(own, serving)
            chunk.index = own[0].choice - self._merged_before[own[0].item] if self.listed else None
            yield chunk

    @cached_property
    def _merged_before(self) -> list[int]:
        """For each item, how many more choices than results those before it have."""
        return [0, *accumulate(max(row.item.params.beams - 1, 0) for row in self._rows)]

    def _by_result(self, deltas: list[Delta]) -> list[list[Delta]]:
        """The finished beams of a search come together."""
        results: list[list[Delta]] = []
        for delta in deltas:
            row, last = self._rows[delta.item], results[-1][0] if results else None
            if not (row.item.params.beams and last and last.finish and last.item == delta.item):
                results.append([delta])
            elif len(results[-1]) < row.n:
                results[-1].append(delta)
        return results

    def _advance(self, delta: Delta) -> tuple[ScoreTable, Output]:
        if delta.prompt_scores is not None:
            prompt_scores, output = delta.prompt_scores, Output(delta.text, delta.ids, delta.scores)
        else:
            prompt_scores, output = self._progress.pop(delta.choice)
            output.text += delta.text
            output.ids = array("i", [*output.ids, *delta.ids])
            if delta.scores:
                output.scores.extend(delta.scores)
        if delta.finish is None:
            self._progress[delta.choice] = prompt_scores, output
        else:
            output.beam_score, output.cumulative_logprob = (
                delta.finish.beam_score,
                delta.finish.cumulative_logprob,
            )
        return prompt_scores, output

    def _outputs(self, deltas: list[Delta]) -> tuple[ScoreTable, list[Output]]:
        """The prompt's scores, and the one sample or the beams."""
        first = deltas[0]
        if first.step is None:
            self._searches.pop(first.item, None)
            advanced = [self._advance(delta) for delta in deltas]
            return advanced[0][0], [output for _, output in advanced]
        if first.item not in self._searches:
            self._searches[first.item] = LiveBeams(self._rows[first.item].item, self._vocabulary)
        assert first.prompt_scores is not None
        return first.prompt_scores, self._searches[first.item].advance(first.step)

    def _render(self, deltas: list[Delta], serving: Serving) -> Generated:
        delta = deltas[0]
        row, finish = self._rows[delta.item], delta.finish
        prompt_scores, outputs = self._outputs(deltas)
        params, best = row.item.params, self._result(outputs[0], finish, row.item.params)
        meta = MetaInfo(
            id=row.item.name,
            prompt_tokens=len(row.item.ids),
            completion_tokens=sum(len(output.ids) for output in outputs),
            cached_tokens=finish.cached if finish else 0,
            cache_miss_count=finish.compiled if finish else 0,
            e2e_latency=time.monotonic() - self._started,
            weight_version=serving.weight_version,
            weight_versions=serving.versions(delta.choice, len(best.output_ids)),
            system_fingerprint=serving.fingerprint_of(delta.item),
            seed=row.seed,
            logprobs_mode=params.mode,
            **asdict(best.meta_info),
        )
        if routing := self._experts.take(delta, row.item):
            meta.routed_experts, meta.routed_experts_start_len = routing.as_int32(), routing.start
        if params.logprobs is not None:
            prompt = list(row.item.ids[row.logprob_start :])
            meta.input_token_logprobs, meta.input_top_logprobs, meta.input_token_ids_logprobs = (
                self._logprobs(prompt, 1, prompt_scores, params)
            )
        if params.beams:
            finishes = [each.finish for each in deltas] if finish else [None] * len(outputs)
            meta.beam_results = listed(
                len(outputs),
                max(len(output.ids) for output in outputs) * (self.request.width + 1),
                lambda some: [self._result(outputs[at], finishes[at], params) for at in some],
            )
        return Generated(best.text, best.output_ids, meta)

    def _result(self, output: Output, finish: Finish | None, params: Params) -> BeamResult:
        ids = list(output.ids)
        info = OutputInfo(
            finish_reason=_finish_reason(finish, len(ids)) if finish else None,
            sequence_score=output.beam_score,
            cumulative_logprob=output.cumulative_logprob,
        )
        if params.logprobs is not None:
            info.output_token_logprobs, info.output_top_logprobs, info.output_token_ids_logprobs = (
                self._logprobs(ids, 0, output.scores, params)
            )
        return BeamResult(output.text, ids, info)

    # In these three, the table starts at `ids[first]`, and after an abort it may end early.

    def _logprobs(
        self, ids: list[int], first: int, table: ScoreTable, params: Params
    ) -> tuple[list[Entry], Rows | None, Rows | None]:
        """Those of the tokens, of the alternatives and of the named ids."""
        k = params.logprobs
        top = self._lists(ids, first, table, partial(ScoreTable.top, k=k)) if k else None
        named = self._lists(ids, first, table, ScoreTable.named) if params.ids else None
        return self._chosen(ids, first, table), top, named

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
