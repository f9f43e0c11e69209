"""What /v1/completions and /v1/chat/completions have in common."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar, cast

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from logitline.core import Service
from logitline.core.request import Delta, Fields, Item, TextRules
from logitline.core.scores import ScoreTable
from logitline.core.serving import Serving
from logitline.core.vocabulary import Labels
from logitline.dialects import prompt_logprobs
from logitline.dialects.bad_words import banned_ids
from logitline.dialects.call import Call, new_id
from logitline.dialects.idle import OPENAI_ROUTES, STREAM_OPTIONS, Idle
from logitline.dialects.prompt_logprobs import PackedLogprobs, PromptEntries
from logitline.dialects.prompts import Truncation
from logitline.dialects.sampling import (
    SAMPLING_FIELDS,
    Count,
    Grammar,
    ModeName,
    Name,
    Seed,
    Strict,
)
from logitline.dialects.structured import StructuredSampling, grammar_fields, requested_grammar
from logitline.errors import RequestError
from logitline_protocol.lines import Mode
from logitline_protocol.shared import shared

_FIELDS: Fields = {
    **SAMPLING_FIELDS,
    "beams": "use_beam_search",
    "beam_stops": "stop",
    "grammar": "response_format",
    "grammar_kind": "response_format",
    "ids": "logprob_token_ids",
    "max_new": "max_tokens",
}


class StreamOptions(Strict, kw_only=True):
    idle: ClassVar[Idle] = STREAM_OPTIONS

    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class OpenAIBody(StructuredSampling, kw_only=True):
    idle: ClassVar[Idle] = OPENAI_ROUTES

    model: str | None = None
    max_tokens: Count | None = None
    min_tokens: Count = 0
    seed: Seed | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    include_stop_str_in_output: bool = False
    cache_salt: Name = ""
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    logprob_token_ids: tuple[int, ...] = ()
    logprobs_mode: ModeName | None = None
    prompt_logprobs: Count | None = None
    prompt_logprobs_format: Literal["entries", "base64"] = "entries"
    use_beam_search: bool = False
    length_penalty: Annotated[float, Meta(ge=-8, le=8)] = 1.0
    custom_logit_processor: str | None = None
    bad_words: list[str] | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, le=2**63 - 1)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    request_id: Name = ""
    rid: Name = ""
    best_of: float | None = None


class CachedTokens(Struct):
    cached_tokens: int


class TokenUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens


class Choice(Struct, kw_only=True, omit_defaults=True):
    index: int
    finish_reason: Literal["stop", "length", "abort", "tool_calls"] | None
    matched_stop: str | int | None
    stop_reason: str | int | UnsetType | None = UNSET
    token_ids: list[int] | None = None
    cumulative_logprob: float | None = None
    beam_score: float | None = None


ChoiceType = TypeVar("ChoiceType")
Key = TypeVar("Key")


class Reply(Struct, Generic[ChoiceType], kw_only=True, omit_defaults=True):
    id: str
    object: str
    created: int
    model: str
    choices: list[ChoiceType]
    system_fingerprint: str
    weight_version: str
    seed: int
    logprobs_mode: Mode
    usage: TokenUsage | None = None
    # A chat has one prompt, so these are here. A completion has them on each choice.
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptEntries | PackedLogprobs | None = None


def token_usage(serving: Serving) -> TokenUsage:
    usage = serving.usage()
    return TokenUsage(
        usage.prompt, usage.completion, usage.prompt + usage.completion, CachedTokens(usage.cached)
    )


class RunningUsage:
    """What each choice of a stream has used so far, which is how vLLM and SGLang count in a chunk."""

    def __init__(self) -> None:
        self._tokens: Counter[int] = Counter()
        self._cached: Counter[int] = Counter()
        self._latest: Delta | None = None

    def add(self, delta: Delta) -> None:
        if delta is not self._latest:  # one event may be rendered as several chunks
            self._latest = delta
            self._tokens[delta.choice] += len(delta.ids)
            self._cached[delta.choice] = delta.finish.cached if delta.finish else 0

    def of(self, choice: int, prompt: int) -> TokenUsage:
        tokens = self._tokens[choice]
        return TokenUsage(prompt, tokens, prompt + tokens, CachedTokens(self._cached[choice]))


def alternatives(table: ScoreTable, at: int, k: int, key: Callable[[int], Key]) -> dict[Key, float]:
    """The top k, best first, and then the named ids that are not among them."""
    ids, logprobs = table.top(at, k)
    found = dict(zip(map(key, ids), logprobs, strict=True))
    if table.named_ids:
        ids, logprobs = table.named(at)
        found.update(zip(map(key, ids), logprobs, strict=True))
    return found


def _reseed_repeats(service: Service, items: list[Item]) -> None:
    """The noise depends on the ids, so only a prompt that comes again needs a seed of its own."""
    seen = set()
    for item in items:
        if (key := hash(tuple(item.ids))) in seen:
            item.params = replace(item.params, seed=service.new_seed())
        seen.add(key)


class OpenAICall(Call):
    id_prefix: str
    reply_object: str
    chunk_object: str

    def __init__(self, service: Service, body: OpenAIBody) -> None:
        self._model = service.check_model(body.model)
        if body.best_of not in (None, 1, body.n):
            raise RequestError("Only 1 or the value of `n` is supported.", param="best_of")
        if body.length_penalty != 1 and not body.use_beam_search:
            raise RequestError("This needs `use_beam_search`.", param="length_penalty")
        if body.custom_params and not body.custom_logit_processor:
            raise RequestError("This needs `custom_logit_processor`.", param="custom_params")
        if body.prompt_logprobs_format != "entries" and body.prompt_logprobs is None:
            raise RequestError("This needs `prompt_logprobs`.", param="prompt_logprobs_format")
        if body.truncate_prompt_tokens == 0:
            raise RequestError(
                "Give a number of tokens, or -1 for all that fit.", param="truncate_prompt_tokens"
            )
        if body.rid and body.request_id:
            raise RequestError("This cannot be combined with `request_id`.", param="rid")
        self.stream = body.stream
        self._service = service
        self._options = body
        self._id = body.rid or (
            self.id_prefix + body.request_id if body.request_id else new_id(self.id_prefix)
        )
        continuous = body.stream and body.stream_options and body.stream_options.continuous_usage_stats
        self._running_usage = RunningUsage() if continuous else None
        self._created = int(time.time())
        self._seed = service.new_seed() if body.seed is None else body.seed
        self._labels = Labels() if body.return_tokens_as_token_ids else service.tokenizer.vocabulary.labels

    @staticmethod
    def fields(body: Any) -> Fields:
        if given := grammar_fields(body):
            return {**_FIELDS, "grammar": given[-1], "grammar_kind": given[-1]}
        return _FIELDS

    def _make_request(
        self,
        prompts: list[Sequence[int]],
        max_new: int | None,
        top: int | None,
        prompt_top: int | None,
        echoed: bool = False,
    ) -> None:
        body, service = self._options, self._service
        beams = body.use_beam_search
        stops = body.stops
        if truncation := self._truncation(max_new):
            prompts = [truncation.apply(ids) for ids in prompts]
        params = body.params(
            service,
            seed=self._seed,
            named_mode=body.logprobs_mode,
            default_mode="raw" if beams else service.config.logprobs_mode or "raw",
            processor=body.custom_logit_processor,
            grammar=self._grammar(),
            banned=banned_ids(service, body.bad_words) if body.bad_words else (),
            min_tokens=body.min_tokens,
            logprobs=top,
            ids=shared(body.logprob_token_ids),
            prompt_logprobs=prompt_top,
            beams=body.n if beams else 0,
            length_penalty=body.length_penalty,
            beam_stops=stops if beams else (),
            beam_specials="spell" if beams and stops and not body.skip_special_tokens else "skip",
            salt=shared(body.cache_salt),
        )
        text = TextRules(stops, body.include_stop_str_in_output, body.skip_special_tokens)
        self._mode = params.mode
        items = [Item(ids, max_new, params, body.n, text, self._id, echoed) for ids in prompts]
        if len(items) > 1 and body.seed is None and params.temperature and not beams:
            _reseed_repeats(service, items)
        self.request = service.make_request(items, self.fields(body))

    def _truncation(self, max_new: int | None) -> Truncation | None:
        if (count := self._options.truncate_prompt_tokens) is None:
            return None
        if count < 0:
            count = max(self._service.declared.ctx - (max_new or 0), 1)
        return Truncation(count, self._options.truncation_side)

    def _grammar(self) -> Grammar | None:
        return requested_grammar(self._options)

    def last_chunks(self, serving: Serving) -> Sequence[object]:
        options = self._options.stream_options
        if not (options and options.include_usage):
            return ()
        return [self._envelope([], serving, token_usage(serving))]

    def _envelope(
        self, choices: list[ChoiceType], serving: Serving, usage: TokenUsage | None = None
    ) -> Reply[ChoiceType]:
        if self._running_usage and choices:
            index = cast(Choice, choices[0]).index
            usage = self._running_usage.of(index, len(self.request.items[index // self._options.n].ids))
        return Reply(
            id=self._id,
            object=self.chunk_object if self.stream else self.reply_object,
            created=self._created,
            model=self._model,
            choices=choices,
            system_fingerprint=serving.fingerprint,
            weight_version=serving.weight_version,
            seed=self._seed,
            logprobs_mode=self._mode,
            usage=usage,
        )

    def _choice(self, shape: type[ChoiceType], delta: Delta, /, **content: Any) -> ChoiceType:
        content["index"] = delta.choice
        if finish := delta.finish:
            content["finish_reason"], content["matched_stop"] = finish.reason, finish.matched
            content["stop_reason"] = self._stop_reason(finish.matched)
            content["cumulative_logprob"], content["beam_score"] = (
                finish.cumulative_logprob,
                finish.beam_score,
            )
        else:
            content["finish_reason"] = content["matched_stop"] = content["stop_reason"] = None
        if self._running_usage:
            self._running_usage.add(delta)
        if self._options.return_token_ids:
            content["token_ids"] = list(delta.ids)
        return shape(**content)

    def _stop_reason(self, matched: str | int | None) -> str | int | None:
        """vLLM's name for what matched, in which the model's own end counts as nothing."""
        is_own_end = matched in self._service.tokenizer.end_ids and not self._options.ignore_eos
        return None if is_own_end else matched

    def _prompt_extensions(
        self, delta: Delta
    ) -> tuple[list[int] | None, PromptEntries | PackedLogprobs | None]:
        """`prompt_token_ids` and `prompt_logprobs`, which come with a choice's first event."""
        body = self._options
        if delta.prompt_scores is None:
            return None, None
        ids = self.request.items[delta.item].ids
        shown_ids = list(ids) if body.return_token_ids else None
        if body.prompt_logprobs is None:
            return shown_ids, None
        if body.prompt_logprobs_format == "base64":
            return shown_ids, prompt_logprobs.packed(delta.prompt_scores, body.prompt_logprobs)
        return shown_ids, prompt_logprobs.entries(
            ids, delta.prompt_scores, body.prompt_logprobs, self._labels
        )
