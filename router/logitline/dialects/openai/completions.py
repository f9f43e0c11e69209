"""POST /v1/completions."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from msgspec import Struct

from logitline.core import Service
from logitline.core.cancellation import stop_if_cancelled
from logitline.core.request import Delta, Fields
from logitline.core.scores import ScoreTable
from logitline.core.serving import Serving
from logitline.core.text import spell
from logitline.core.validate import check_limit
from logitline.dialects.bodies.strict import Count
from logitline.dialects.fields.prompts import Prompts, as_batch, ids_of
from logitline.dialects.openai.body import OpenAIBody
from logitline.dialects.openai.call import OpenAICall
from logitline.dialects.openai.reply import Choice, Key, Reply, alternatives
from logitline.dialects.replies.deferred import listed
from logitline.dialects.replies.prompt_logprobs import PackedLogprobs, PromptEntries
from logitline.errors import RequestError

_DEFAULT_MAX_TOKENS = 16

Value = TypeVar("Value")
_Cell = Callable[[ScoreTable, int, int], Value]  # of a table, a row of it, and that row's token


class CompletionBody(OpenAIBody, kw_only=True):
    prompt: Prompts
    logprobs: Count | None = None
    echo: bool = False
    add_special_tokens: bool = True
    tools: tuple[Any, ...] = ()  # the released schema lists it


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
    seed: int | None = None  # where the prompts of a batch do not all have the reply's


class CompletionCall(OpenAICall):
    schema = CompletionBody
    reply_schema = Reply[CompletionChoice]
    id_prefix = "cmpl-"
    reply_object = chunk_object = "text_completion"

    def __init__(self, service: Service, body: CompletionBody) -> None:
        super().__init__(service, body)
        if body.tools:
            raise RequestError("Tool calls need /v1/chat/completions.", param="tools")
        prompts = as_batch(body.prompt)
        check_limit(len(prompts), service.config.limits, "max_prompts", "prompt")
        self._top = 0 if body.logprobs is None and body.logprob_token_ids else body.logprobs
        prompt_top = body.prompt_logprobs
        if body.echo and self._top is not None:
            prompt_top = max(prompt_top or 0, self._top)
        max_new = _DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens
        truncation = self._truncation(max_new)
        prompt_ids = [ids_of(service, prompt, body.add_special_tokens, truncation) for prompt in prompts]
        self._make_request(prompt_ids, max_new, self._top, prompt_top, body.echo)
        self._seeds_differ = len(prompts) > 1 and len({item.params.seed for item in self.request.items}) > 1
        # Here, and not on the event loop. Of a text that may have been cut, only the ids say what is left.
        self._echoes: list[tuple[str, Sequence[int]]] = []
        if body.echo:
            for prompt, ids in zip(prompts, prompt_ids, strict=True):
                is_cut = truncation and len(ids) >= truncation.length
                self._echoes.append(self._echo(ids if is_cut else prompt, body.add_special_tokens))
        body.prompt = ""  # a text may take four times the room that it had in the body

    @staticmethod
    def fields(body: CompletionBody) -> Fields:
        fields = OpenAICall.fields(body)
        return {**fields, "prompt_logprobs": "echo"} if body.echo and body.prompt_logprobs is None else fields

    def reply(self, deltas: list[Delta], serving: Serving) -> Reply[CompletionChoice]:
        return self._whole_reply(deltas, serving, self._render)

    def chunks(self, deltas: list[Delta], serving: Serving) -> Iterator[object]:
        return (self._envelope([self._render(delta, serving)], serving) for delta in deltas)

    def _echo(self, prompt: str | Sequence[int], add_special_tokens: bool) -> tuple[str, Sequence[int]]:
        """A prompt's text, and where its tokens start if the reply says so."""
        stop_if_cancelled()
        tokenizer = self._service.tokenizer
        if isinstance(prompt, str):
            # Not every text survives tokenizing, and the client expects its own back.
            text, offsets = prompt, [] if self._top is None else tokenizer.offsets(prompt, add_special_tokens)
        else:
            text, offsets = spell(tokenizer.vocabulary, prompt)
        return text, () if self._top is None else array("i", offsets)

    def _render(self, delta: Delta, serving: Serving) -> CompletionChoice:
        item, is_first = self.request.items[delta.item], delta.prompt_scores is not None
        text, ids, offsets = delta.text, list(delta.ids), list(delta.offsets)
        if self._echoes:
            prompt_text, prompt_offsets = self._echoes[delta.item]
            offsets = [len(prompt_text) + offset for offset in offsets]
            if is_first:
                text, ids, offsets = prompt_text + text, [*item.ids, *ids], [*prompt_offsets, *offsets]
        logprobs = None if self._top is None else self._logprobs(delta, ids, offsets, self._top)
        choice = self._choice(CompletionChoice, delta, serving, text=text, logprobs=logprobs)
        choice.prompt_token_ids, choice.prompt_logprobs = self._prompt_extensions(delta)
        if self._seeds_differ and is_first:
            choice.seed = item.params.seed
        return choice

    def _logprobs(self, delta: Delta, ids: list[int], offsets: list[int], k: int) -> CompletionLogprobs:
        """`ids` may start with the echoed prompt."""
        column = partial(_column, delta, ids)
        label, width = self._labels.__getitem__, self.request.width
        logprobs = CompletionLogprobs(
            tokens=list(map(label, ids)),
            token_logprobs=column(1, lambda table, at, _: table.logprobs[at]),
            top_logprobs=column(width, lambda table, at, token: _top(table, at, token, k, label)),
            text_offset=offsets,
        )
        if self._options.return_token_ids:
            logprobs.top_token_ids = column(width, lambda table, at, token: [*_top(table, at, token, k, int)])
            logprobs.ranks = column(1, lambda table, at, _: table.ranks[at])
        return logprobs


def _column(delta: Delta, ids: list[int], width: int, value: _Cell[Value]) -> list[Value | None]:
    return listed(len(ids), width, partial(_cells, delta, ids, value))


def _cells(delta: Delta, ids: list[int], value: _Cell[Value], places: range) -> list[Value | None]:
    echoed, prompt = len(ids) - len(delta.ids), delta.prompt_scores
    cells: list[Value | None] = []
    for place in places:
        if place >= echoed:
            cells.append(value(delta.scores, place - echoed, ids[place]))
        else:  # An aborted request was not scored to its end.
            cells.append(
                value(prompt, place - 1, ids[place]) if prompt and 0 < place <= len(prompt) else None
            )
    return cells


def _top(table: ScoreTable, at: int, token: int, k: int, key: Callable[[int], Key]) -> dict[Key, float]:
    row = alternatives(table, at, k, key)
    row[key(token)] = table.logprobs[at]
    return row
