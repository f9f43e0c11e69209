"""The call that completions, chats and /inference/v1/generate build on."""

import time
from collections.abc import Callable, Sequence
from typing import Any, cast

from msgspec.structs import replace

from logitline.core import Service
from logitline.core.formats import Grammar
from logitline.core.request import Delta, Fields, Item, TextRules
from logitline.core.serving import Serving
from logitline.core.vocabulary import Labels
from logitline.dialects.call import Call, new_id
from logitline.dialects.fields.bad_words import banned_ids
from logitline.dialects.fields.prompts import Truncation
from logitline.dialects.fields.sampling import SAMPLING_FIELDS
from logitline.dialects.fields.structured import grammar_fields, requested_grammar
from logitline.dialects.openai.body import OpenAIBody, check_combinations
from logitline.dialects.openai.reply import (
    Choice,
    ChoiceType,
    Reply,
    RunningUsage,
    SglangExtension,
    TokenUsage,
    token_usage,
)
from logitline.dialects.replies import prompt_logprobs
from logitline.dialects.replies.experts import ExpertLog, Routing
from logitline.dialects.replies.prompt_logprobs import PackedLogprobs, PromptEntries
from logitline.fleet import Segment
from logitline_protocol.shared import shared

_FIELDS: Fields = {
    **SAMPLING_FIELDS,
    "beams": "use_beam_search",
    "beam_stops": "stop",
    "experts_start": "routed_experts_prompt_start",
    "grammar": "response_format",
    "ids": "logprob_token_ids",
    "max_new": "max_tokens",
}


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
    has_sglext = True

    def __init__(self, service: Service, body: OpenAIBody) -> None:
        self._model, self._adapter = service.models.choose(body.model, body.lora_path)
        check_combinations(body)
        self.stream = body.stream
        self._service = service
        self._options = body
        self._id = body.rid or (
            self.id_prefix + body.request_id if body.request_id else new_id(self.id_prefix)
        )
        continuous = body.stream and body.stream_options and body.stream_options.continuous_usage_stats
        self._running_usage = RunningUsage() if continuous else None
        self._experts = ExpertLog(service.declared.routing)
        self._experts_form = service.config.routed_experts
        self._first_routing: Routing | None = None
        self._created = int(time.time())
        self._seed = service.new_seed() if body.seed is None else body.seed
        self._labels = Labels() if body.return_tokens_as_token_ids else service.tokenizer.vocabulary.labels

    @staticmethod
    def fields(body: Any) -> Fields:
        fields = _FIELDS
        if given := grammar_fields(body):
            fields = {**fields, "grammar": given[-1]}
        if body.routed_experts_start_len:
            fields = {**fields, "experts_start": "routed_experts_start_len"}
        return fields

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
        if truncation := self._truncation(max_new):
            prompts = [truncation.apply(ids) for ids in prompts]
        params = body.params(
            service,
            seed=self._seed,
            named_mode=body.logprobs_mode,
            default_mode="raw",
            processor=body.custom_logit_processor,
            grammar=self._grammar(),
            banned=banned_ids(service, body.bad_words) if body.bad_words else (),
            min_tokens=body.min_tokens,
            logprobs=top,
            ids=shared(body.logprob_token_ids),
            prompt_logprobs=prompt_top,
            beams=body.n if beams else 0,
            length_penalty=body.length_penalty,
            salt=shared(body.cache_salt),
            adapter=self._adapter,
        )
        text = TextRules(body.stops, body.include_stop_str_in_output, body.skip_special_tokens)
        self._mode = params.mode
        items = [Item(ids, max_new, params, body.n, text, self._id, echoed) for ids in prompts]
        if len(items) > 1 and body.seed is None and params.temperature and not beams:
            _reseed_repeats(service, items)
        if self._wants_experts():
            start = body.routed_experts_start_len or body.routed_experts_prompt_start
            for item in items:
                item.params = replace(item.params, experts=len(item.ids) - 1 if start < 0 else start)
        self.request = service.make_request(items, self.fields(body))

    def _wants_experts(self) -> bool:
        body = self._options
        if body.return_routed_experts is not None:
            return body.return_routed_experts
        return bool(self._experts_form and self._service.declared.routing and not body.use_beam_search)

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
        usage = token_usage(serving) if options and options.include_usage else None
        if not (usage or self._first_routing):
            return ()
        return [self._closed(self._envelope([], serving, usage))]

    def _whole_reply(
        self, deltas: list[Delta], serving: Serving, render: Callable[[Delta, Serving], ChoiceType]
    ) -> Reply[ChoiceType]:
        # The choices may be rendered only while the reply is written.
        if deltas[0].experts is not None:
            self._routing(deltas[0])
        choices = self._each(deltas, lambda delta: render(delta, serving))
        return self._closed(self._envelope(choices, serving, token_usage(serving)))

    def _closed(self, reply: Reply[ChoiceType]) -> Reply[ChoiceType]:
        if self._first_routing:
            reply.sglext = SglangExtension(self._first_routing.as_int32())
        return reply

    def _routing(self, delta: Delta) -> Routing | None:
        routing = self._experts.take(delta, self.request.items[delta.item])
        if routing and delta.choice == 0 and self._options.return_routed_experts and self.has_sglext:
            self._first_routing = routing
        return routing

    def _versions(self, choice: int, serving: Serving) -> list[Segment] | None:
        wanted = self._options.return_weight_versions or serving.changed_weights
        return serving.versions(choice) if wanted else None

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

    def _choice(
        self, shape: type[ChoiceType], delta: Delta, serving: Serving, /, **content: Any
    ) -> ChoiceType:
        content["index"] = delta.choice
        if finish := delta.finish:
            content["finish_reason"], content["matched_stop"] = finish.reason, finish.matched
            content["stop_reason"] = self._stop_reason(finish.matched)
            content["cumulative_logprob"], content["beam_score"] = (
                finish.cumulative_logprob,
                finish.beam_score,
            )
            content["weight_versions"] = self._versions(delta.choice, serving)
        else:
            content["finish_reason"] = content["matched_stop"] = content["stop_reason"] = None
        if delta.experts is not None and (routing := self._routing(delta)):
            is_object = self._experts_form == "prime-rl"
            content["routed_experts"] = routing.as_object() if is_object else routing.as_npy()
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
