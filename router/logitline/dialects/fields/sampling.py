"""The sampling fields that all dialects share."""

from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, field

from logitline.core import Service
from logitline.core.formats import Grammar
from logitline.core.request import Fields
from logitline.core.sampling_defaults import NEUTRAL, RepetitionPenalty, Share, Temperature, TopK
from logitline.dialects.bodies.strict import Strict
from logitline.errors import RequestError
from logitline_protocol.lines import Mode, Params
from logitline_protocol.shared import derived, shared

Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
ModeName = Literal["raw", "scaled", "processed", "raw_logprobs", "processed_logprobs"]

_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Stop = Annotated[str, Meta(min_length=1)]
_MODES: dict[ModeName, Mode] = {
    "raw": "raw",
    "scaled": "scaled",
    "processed": "processed",
    "raw_logprobs": "raw",
    "processed_logprobs": "processed",
}

SAMPLING_FIELDS: Fields = {
    "adapter": "model",
    "allowed": "allowed_token_ids",
    "banned": "bad_words",
    "bias": "logit_bias",
    "experts": "return_routed_experts",
    "mode": "logprobs_mode",
    "prompt_mode": "logprobs_mode",
    "processor": "custom_logit_processor",
    "processor_params": "custom_params",
    "salt": "cache_salt",
    "stop_ids": "stop_token_ids",
    "stops": "stop",
}


class Sampling(Strict, kw_only=True, dict=True):
    """All prompts of a batch may have the same one, so it prepares each large value once."""

    n: Annotated[int, Meta(ge=1, lt=2**31)] = 1
    # For these five, None is the server's default.
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repetition_penalty: RepetitionPenalty | None = None
    frequency_penalty: _Penalty = 0.0
    presence_penalty: _Penalty = 0.0
    logit_bias: dict[int, Annotated[float, Meta(ge=-1e30, le=1e30)]] = field(default_factory=dict)
    allowed_token_ids: Annotated[list[int], Meta(min_length=1)] | None = None
    stop: _Stop | list[_Stop] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # fast tokenizers add none either way
    custom_params: dict[str, Any] | None = None

    @property
    def stops(self) -> tuple[str, ...]:
        return self._stops if self.stop else ()

    @cached_property
    def _stops(self) -> tuple[str, ...]:
        return shared((self.stop,) if isinstance(self.stop, str) else tuple(self.stop))

    @cached_property
    def _bias(self) -> tuple[tuple[int, float], ...]:
        return shared(tuple(sorted(self.logit_bias.items())))

    @cached_property
    def _allowed(self) -> tuple[int, ...]:
        return shared(tuple(sorted(set(self.allowed_token_ids or ()))))

    @cached_property
    def _stop_ids(self) -> tuple[int, ...]:
        return shared(tuple(self.stop_token_ids))

    @cached_property
    def _processor_params(self) -> str:
        return shared(msgspec.json.encode(self.custom_params or {}).decode())

    def params(
        self,
        service: Service,
        *,
        seed: int,
        named_mode: ModeName | None,
        default_mode: Mode,
        processor: str | None,
        grammar: Grammar | None,
        beams: int,
        **others: Any,
    ) -> Params:
        """`others` are fields of Params that each dialect spells in its own way."""
        if grammar and self.ignore_eos:
            raise RequestError(
                "Structured output ends with an end-of-sequence token, which cannot be ignored.",
                param="ignore_eos",
            )
        stop_ids = () if self.ignore_eos else service.end_ids()
        if self.stop_token_ids:
            stop_ids = derived(self._stop_ids, _after, stop_ids)
        # A search draws nothing, and would refuse the checkpoint's filters.
        default = NEUTRAL if beams else service.sampling_defaults
        top_k = default.top_k if self.top_k is None else self.top_k
        top_p = default.top_p if self.top_p is None else self.top_p
        beam_stops = self.stops if beams else ()
        default_mode = "raw" if beams else service.config.logprobs_mode or default_mode
        return Params(
            seed=seed % 2**64,
            temperature=default.temperature if self.temperature is None else self.temperature,
            top_k=max(top_k, 0) if top_p else 1,
            top_p=top_p or 1.0,
            min_p=default.min_p if self.min_p is None else self.min_p,
            repetition_penalty=self.repetition_penalty or default.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            bias=self._bias if self.logit_bias else (),  # a cached property costs most the first time
            allowed=self._allowed if self.allowed_token_ids else (),
            stop_ids=stop_ids,
            mode=_MODES[named_mode] if named_mode else default_mode,
            prompt_mode="scaled" if named_mode == "scaled" else "raw",
            processor=service.processor_named(processor) if processor else "",
            processor_params=self._processor_params if processor else "",
            grammar_kind=grammar[0] if grammar else None,
            grammar=grammar[1] if grammar else "",
            beams=beams,
            beam_stops=beam_stops,
            beam_specials="spell" if beam_stops and not self.skip_special_tokens else "skip",
            **others,
        )


def _after(own: tuple[int, ...], first: tuple[int, ...]) -> tuple[int, ...]:
    return shared(tuple(dict.fromkeys((*first, *own))))
