"""POST /v1/completions."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from logitline.core import Service
from logitline.core.generation import Generation
from logitline.core.request import Delta, Fields
from logitline.core.text import spell
from logitline.core.validate import check_limit
from logitline.dialects.openai import (
    Choice,
    Key,
    OpenAIBody,
    OpenAICall,
    Reply,
    alternatives,
    token_usage,
)
from logitline.dialects.prompt_logprobs import PackedLogprobs, PromptEntries
from logitline.dialects.prompts import Prompts, as_batch
from logitline.dialects.sampling import Count
from logitline_protocol.lines import Scores

_DEFAULT_MAX_TOKENS = 16


class CompletionBody(OpenAIBody, kw_only=True):
    prompt: Prompts
    logprobs: Count | None = None
    echo: bool = False
    add_special_tokens: bool = True


class CompletionLogprobs(Struct, omit_defaults=True):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]
    # With return_token_ids. The ids are in the order of the keys of top_logprobs.
    ranks: list[int | None] | None = None
    top_token_ids: list[list[int] | None] | None = None


class CompletionChoice(Choice, kw_only=True):
    text: str
    logprobs: CompletionLogprobs | None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptEntries | PackedLogprobs | None = None


class CompletionCall(OpenAICall):
    schema = CompletionBody
    reply_schema = Reply[CompletionChoice]
    id_prefix = "cmpl-"
    reply_object = chunk_object = "text_completion"

    def __init__(self, service: Service, body: CompletionBody) -> None:
        super().__init__(service, body)
        prompts = as_batch(body.prompt)
        check_limit(len(prompts), service.config.limits, "max_prompts", "prompt")
        self._top = 0 if body.logprobs is None and body.logprob_token_ids else body.logprobs
        prompt_top = body.prompt_logprobs
        if body.echo and self._top is not None:
            prompt_top = max(prompt_top or 0, self._top)
        prompt_ids = [service.prompt_ids(prompt, body.add_special_tokens) for prompt in prompts]
        max_new = _DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens
        self._plan(prompt_ids, max_new, self._top, prompt_top)
        self._echoes = (
            [self._echo(prompt, body.add_special_tokens) for prompt in prompts] if body.echo else []
        )

    @staticmethod
    def fields(body: CompletionBody) -> Fields:
        fields = OpenAICall.fields(body)
        return {**fields, "prompt_logprobs": "echo"} if body.echo and body.prompt_logprobs is None else fields

    def reply(self, deltas: list[Delta], generation: Generation) -> Reply[CompletionChoice]:
        return self._envelope([self._render(delta) for delta in deltas], generation, token_usage(generation))

    def chunks(self, deltas: list[Delta], generation: Generation) -> Sequence[object]:
        return [self._envelope([self._render(delta)], generation) for delta in deltas]

    def _echo(self, prompt: str | list[int], add_special_tokens: bool) -> tuple[str, list[int]]:
        tokenizer = self._service.tokenizer
        if isinstance(prompt, list):
            return spell(tokenizer.vocabulary, prompt)
        # Not every text survives tokenizing, and the client expects its own back.
        return prompt, [] if self._top is None else tokenizer.offsets(prompt, add_special_tokens)

    def _render(self, delta: Delta) -> CompletionChoice:
        text, ids, offsets = delta.text, delta.ids, delta.offsets
        scores: Sequence[Scores | None] = delta.scores
        if self._echoes:
            prompt_text, prompt_offsets = self._echoes[delta.item]
            offsets = [len(prompt_text) + offset for offset in offsets]
            if delta.prompt_scores is not None:
                prompt = self.request.items[delta.item].ids
                unscored = [None] * (len(prompt) - 1 - len(delta.prompt_scores))  # after an abort
                scores = [None, *delta.prompt_scores, *unscored, *scores]
                text, ids, offsets = prompt_text + text, prompt + ids, prompt_offsets + offsets
        logprobs = None if self._top is None else self._logprobs(ids, scores, offsets, self._top)
        choice = self._choice(CompletionChoice, delta, text=text, logprobs=logprobs)
        choice.prompt_token_ids, choice.prompt_logprobs = self._prompt_extensions(delta)
        return choice

    def _logprobs(
        self, ids: list[int], scores: Sequence[Scores | None], offsets: list[int], k: int
    ) -> CompletionLogprobs:
        label = self._labels.__getitem__
        positions = list(zip(ids, scores, strict=True))
        logprobs = CompletionLogprobs(
            tokens=list(map(label, ids)),
            token_logprobs=[None if position is None else position.logprob for position in scores],
            top_logprobs=[_top(token, position, k, label) for token, position in positions],
            text_offset=offsets,
        )
        if self._options.return_token_ids:
            rows = (_top(token, position, k, int) for token, position in positions)
            logprobs.top_token_ids = [None if row is None else list(row) for row in rows]
            logprobs.ranks = [None if position is None else position.rank for position in scores]
        return logprobs


def _top(token: int, scores: Scores | None, k: int, key: Callable[[int], Key]) -> dict[Key, float] | None:
    if scores is None:
        return None
    row = alternatives(scores, k, key)
    row[key(token)] = scores.logprob
    return row
