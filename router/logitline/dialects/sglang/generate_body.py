"""Read a /generate body, whose options may be one for all prompts or one for each."""

from functools import cached_property
from typing import Annotated, Any, ClassVar, cast

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from logitline.core import Service
from logitline.core.formats import Grammar
from logitline.core.request import Fields, Item, TextRules
from logitline.core.validate import check_limit
from logitline.dialects.bodies.idle import GENERATE, SAMPLING_PARAMS, Idle
from logitline.dialects.bodies.strict import Count, Name, Strict
from logitline.dialects.call import new_id
from logitline.dialects.fields.prompts import Prompt, Prompts, as_batch, ids_of, is_batch
from logitline.dialects.fields.sampling import SAMPLING_FIELDS, ModeName, Sampling, Seed
from logitline.dialects.fields.structured import one_grammar
from logitline.errors import RequestError
from logitline_protocol.shared import shared

_Start = Annotated[int, Meta(ge=-1)]
_PER_PROMPT = (
    "sampling_params",
    "return_logprob",
    "logprob_start_len",
    "top_logprobs_num",
    "token_ids_logprob",
    "custom_logit_processor",
    "rid",
    "lora_path",
    "return_routed_experts",
    "routed_experts_start_len",
)

_FIELDS: Fields = {
    **SAMPLING_FIELDS,
    "adapter": "lora_path",
    "beams": "beam_width",
    "beam_stops": "stop",
    "experts_start": "routed_experts_start_len",
    "grammar": "json_schema",
    "ids": "token_ids_logprob",
    "live": "stream",
    "logprobs": "return_logprob",
    "max_new": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "prompt_logprobs": "logprob_start_len",
    "prompt_start": "logprob_start_len",
}


class SamplingParams(Sampling, kw_only=True):
    idle: ClassVar[Idle] = SAMPLING_PARAMS

    max_new_tokens: Count = 128
    min_new_tokens: Count = 0
    no_stop_trim: bool = False
    json_schema: str | None = None
    regex: str | None = None
    ebnf: str | None = None
    sampling_seed: Seed | None = None
    beam_width: Annotated[int, Meta(ge=1, le=1024)] = 1  # which samples
    length_penalty: Annotated[float, Meta(ge=-8, le=8)] = 1.0

    @cached_property
    def grammar(self) -> Grammar | None:
        return one_grammar(self.grammar_field, self.json_schema or None, self.regex or None, rules=self.ebnf)

    @property
    def grammar_field(self) -> str:
        return "ebnf" if self.ebnf else "json_schema" if self.json_schema and not self.regex else "regex"


class GenerateBody(Strict, kw_only=True):
    idle: ClassVar[Idle] = GENERATE

    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: SamplingParams | list[SamplingParams] = field(default_factory=SamplingParams)
    return_logprob: bool | list[bool] = False
    logprob_start_len: _Start | list[_Start | None] = -1
    top_logprobs_num: Count | list[Count | None] = 0
    token_ids_logprob: list[int | list[int] | None] = field(default_factory=list)
    return_text_in_logprobs: bool = False
    logprobs_mode: ModeName | None = None
    custom_logit_processor: str | list[str | None] | None = None
    cache_salt: Name = ""
    rid: Name | list[Name] | None = None
    stream: bool = False
    model: str | None = None
    lora_path: str | list[str | None] | None = None
    return_routed_experts: bool | list[bool | None] = False
    routed_experts_start_len: _Start | list[_Start | None] = 0

    def is_batch(self) -> bool:
        return is_batch(self._prompts())

    def prompts(self) -> list[Prompt]:
        return as_batch(self._prompts())

    def fields(self) -> Fields:
        names = {**_FIELDS, "prompt": "text" if self.input_ids is None else "input_ids"}
        if self.top_logprobs_num:
            names["logprobs"] = "top_logprobs_num"
        given = self.sampling_params if isinstance(self.sampling_params, list) else [self.sampling_params]
        if first := next(
            (each for each in given if (each.ebnf, each.regex, each.json_schema) != (None,) * 3), None
        ):
            names["grammar"] = first.grammar_field
        if any(each.beam_width > 1 for each in given):
            names["n"] = "beam_width"
        return names

    def per_prompt_options(self) -> dict[str, list[Any]]:
        """The options that were given as one value for each prompt."""
        count = len(self.prompts())
        options = {name: value for name in _PER_PROMPT if isinstance(value := getattr(self, name), list)}
        if all(isinstance(token, int) for token in self.token_ids_logprob):
            options.pop("token_ids_logprob", None)
        elif any(isinstance(token, int) for token in self.token_ids_logprob):
            raise RequestError("Token ids cannot be mixed with lists.", param="token_ids_logprob")
        for name, values in options.items():
            if len(values) != count:
                raise RequestError(f"This has {len(values)} entries for {count} prompts.", param=name)
        return options

    def split(self) -> list["GenerateBody"]:
        """One body for each prompt, with that prompt's options."""
        options = self.per_prompt_options()
        source = "text" if self.input_ids is None else "input_ids"
        common: Any = {"cache_salt": shared(self.cache_salt)}
        if "token_ids_logprob" not in options and isinstance(self.token_ids_logprob, list):
            common["token_ids_logprob"] = shared(tuple(self.token_ids_logprob))
        singles = [
            replace(self, **common, **{source: prompt}, **_options_of(index, options))
            for index, prompt in enumerate(self.prompts())
        ]
        _refuse_unused(singles)
        plain: dict[int, SamplingParams] = {}
        return [_without_unused(single, plain) for single in singles]

    def _prompts(self) -> Prompts:
        if (self.text is None) == (self.input_ids is None):
            raise RequestError("Give either `text` or `input_ids`.", param="text")
        return cast(Prompts, self.input_ids if self.text is None else self.text)


class Row(Struct):
    """One prompt of a batch."""

    item: Item
    seed: int
    logprob_start: int  # the first prompt position with an entry; the prompt's length for none
    n: int  # its samples, or how many of its beams the reply ends with


def read_rows(service: Service, body: GenerateBody) -> list[Row]:
    check_limit(len(body.prompts()), service.config.limits, "max_prompts", "prompt")
    return [_row(service, single) for single in body.split()]


def _options_of(index: int, options: dict[str, list[Any]]) -> dict[str, Any]:
    absent = GenerateBody()
    return {
        name: getattr(absent, name) if values[index] is None else values[index]
        for name, values in options.items()
    }


def _refuse_unused(singles: list[Any]) -> None:
    """An option may be meant for only some prompts of a batch, but not for none."""
    for name, needed, values in (
        ("top_logprobs_num", "return_logprob", (single.top_logprobs_num for single in singles)),
        ("token_ids_logprob", "return_logprob", (single.token_ids_logprob for single in singles)),
        ("custom_params", "custom_logit_processor", (each.sampling_params.custom_params for each in singles)),
    ):
        if any(values) and not any(getattr(single, needed) for single in singles):
            raise RequestError(f"This needs `{needed}`.", param=name)


def _without_unused(single: Any, plain: dict[int, SamplingParams]) -> GenerateBody:
    """`plain` keeps the parameters that have lost their `custom_params`, since prompts may share them."""
    if not single.return_logprob:
        single.top_logprobs_num, single.token_ids_logprob = 0, []
    if (sampling := single.sampling_params).custom_params and not single.custom_logit_processor:
        single.sampling_params = plain.setdefault(id(sampling), replace(sampling, custom_params=None))
    return cast(GenerateBody, single)


def _row(service: Service, body: Any) -> Row:
    """`body` is a GenerateBody in which no option is a list of per-prompt values any more."""
    sampling: SamplingParams = body.sampling_params
    ids = ids_of(service, body.input_ids if body.text is None else body.text)
    start = body.logprob_start_len if body.return_logprob and body.logprob_start_len >= 0 else len(ids)
    if start > len(ids):
        raise RequestError(f"{start} is past the prompt's {len(ids)} tokens.", param="logprob_start_len")
    scores_prompt = start + 1 < len(ids)
    # Trainers repeat a prompt in one batch and expect different samples, so each gets its own seed.
    seed = service.new_seed() if sampling.sampling_seed is None else sampling.sampling_seed
    experts = len(ids) - 1 if body.routed_experts_start_len < 0 else body.routed_experts_start_len
    beams = _beams(sampling)
    params = sampling.params(
        service,
        seed=seed,
        named_mode=body.logprobs_mode,
        default_mode="scaled",
        processor=body.custom_logit_processor,
        grammar=sampling.grammar,
        min_tokens=sampling.min_new_tokens,
        logprobs=body.top_logprobs_num if body.return_logprob else None,
        ids=named if isinstance(named := body.token_ids_logprob, tuple) else tuple(named),
        prompt_logprobs=body.top_logprobs_num if scores_prompt else None,
        prompt_start=start + 1 if scores_prompt else 1,
        beams=beams,
        length_penalty=sampling.length_penalty,
        live=int(beams > 0 and body.stream),
        salt=body.cache_salt,
        adapter=service.models.choose(body.model, body.lora_path)[1],
        experts=experts if body.return_routed_experts else None,
    )
    text = TextRules(sampling.stops, sampling.no_stop_trim, sampling.skip_special_tokens)
    item = Item(ids, sampling.max_new_tokens, params, beams or sampling.n, text, body.rid or new_id())
    return Row(item, seed, start, sampling.n)


def _beams(sampling: SamplingParams) -> int:
    if sampling.beam_width == 1:
        if sampling.length_penalty != 1:
            raise RequestError("This needs a `beam_width` above 1.", param="length_penalty")
        return 0
    if sampling.n > sampling.beam_width:
        raise RequestError(
            f"A search of width {sampling.beam_width} has no more results.", param="sampling_params.n"
        )
    return sampling.beam_width
