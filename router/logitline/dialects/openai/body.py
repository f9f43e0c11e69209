"""The request fields that completions, chats and /inference/v1/generate have in common."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from logitline.dialects.bodies.idle import OPENAI_ROUTES, STREAM_OPTIONS, Idle
from logitline.dialects.bodies.strict import Count, Name, Strict
from logitline.dialects.fields.sampling import ModeName, Seed
from logitline.dialects.fields.structured import StructuredSampling
from logitline.errors import RequestError


class StreamOptions(Strict, kw_only=True):
    idle: ClassVar[Idle] = STREAM_OPTIONS

    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class OpenAISampling(StructuredSampling, kw_only=True):
    """What /inference/v1/generate has in its `sampling_params`, and the other two at the top."""

    idle: ClassVar[Idle] = OPENAI_ROUTES

    max_tokens: Count | None = None
    min_tokens: Count = 0
    seed: Seed | None = None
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
    best_of: float | None = None
    return_weight_versions: bool = False
    return_routed_experts: bool | None = None  # None leaves it to the config
    routed_experts_prompt_start: Count = 0
    routed_experts_start_len: Annotated[int, Meta(ge=-1)] = 0  # SGLang's name, in which -1 is the last token


class OpenAIBody(OpenAISampling, kw_only=True):
    model: str | None = None
    lora_path: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    request_id: Name = ""
    rid: Name = ""


def check_combinations(body: OpenAIBody) -> None:
    if body.best_of not in (None, 1, body.n):
        raise RequestError("Only 1 or the value of `n` is supported.", param="best_of")
    if body.length_penalty != 1 and not body.use_beam_search:
        raise RequestError("This needs `use_beam_search`.", param="length_penalty")
    if body.custom_params and not body.custom_logit_processor:
        raise RequestError("This needs `custom_logit_processor`.", param="custom_params")
    if body.prompt_logprobs_format != "entries" and body.prompt_logprobs is None:
        raise RequestError("This needs `prompt_logprobs`.", param="prompt_logprobs_format")
    if body.truncate_prompt_tokens == 0:
        raise RequestError("Give a number of tokens, or -1 for all that fit.", param="truncate_prompt_tokens")
    if body.rid and body.request_id:
        raise RequestError("This cannot be combined with `request_id`.", param="rid")
    if body.routed_experts_prompt_start and body.routed_experts_start_len:
        raise RequestError(
            "This cannot be combined with `routed_experts_prompt_start`.", param="routed_experts_start_len"
        )
