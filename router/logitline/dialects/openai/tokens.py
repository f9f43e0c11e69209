"""POST /inference/v1/generate: vLLM's route for token ids in and token ids out."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import asdict

from logitline.core import Service
from logitline.core.request import Delta, Fields
from logitline.core.scores import ScoreTable
from logitline.core.serving import Serving
from logitline.core.vocabulary import Labels
from logitline.dialects.bodies.idle import TOKEN_SAMPLING, TOKENS, Idle
from logitline.dialects.bodies.strict import Count, Name, Strict
from logitline.dialects.fields.prompts import ids_of
from logitline.dialects.openai.body import OpenAIBody, OpenAISampling, StreamOptions
from logitline.dialects.openai.call import OpenAICall
from logitline.dialects.openai.reply import Choice, Reply
from logitline.dialects.replies.deferred import listed
from logitline.dialects.replies.prompt_logprobs import ranked
from logitline.errors import RequestError

# Clients put these in either place.
_IN_BOTH = ("cache_salt", "return_token_ids", "return_routed_experts")
_AT_THE_TOP = ("model", "lora_path", "stream", "stream_options", "request_id")


class TokenSampling(OpenAISampling, kw_only=True):
    idle: ClassVar[Idle] = TOKEN_SAMPLING

    logprobs: Count | None = None


class TokensBody(Strict, kw_only=True):
    idle: ClassVar[Idle] = TOKENS

    token_ids: Annotated[list[int], Meta(min_length=1)]
    sampling_params: TokenSampling = field(default_factory=TokenSampling)
    output_mode: Literal["tokens", "text"] = "tokens"
    model: str | None = None
    lora_path: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    request_id: Name = ""
    cache_salt: Name | None = None
    return_token_ids: bool | None = None
    return_routed_experts: bool | None = None

    def flattened(self) -> OpenAIBody:
        fields = {name: getattr(self.sampling_params, name) for name in OpenAISampling.__struct_fields__}
        for name in _IN_BOTH:
            if (value := getattr(self, name)) is not None:
                if fields[name] and fields[name] != value:
                    raise RequestError("`sampling_params` gives another value for this.", param=name)
                fields[name] = value
        fields["return_weight_versions"] = True
        fields["return_tokens_as_token_ids"] |= self.output_mode == "tokens"
        return OpenAIBody(**fields, **{name: getattr(self, name) for name in _AT_THE_TOP})


class Candidate(Struct, gc=False):
    """Clients read `token` or `token_id`, by the version of vLLM that they were written for."""

    token: str
    token_id: int
    logprob: float
    rank: int | None  # not known for a named id outside the top k


class ChosenToken(Candidate):
    top_logprobs: list[Candidate]  # the chosen token first


class TokensLogprobs(Struct):
    content: list[ChosenToken]


class TokensChoice(Choice, kw_only=True):
    logprobs: TokensLogprobs | None
    text: str | None = None


class TokensReply(Reply[TokensChoice], kw_only=True):
    request_id: str
    output_mode: Literal["tokens", "text"]


class TokensCall(OpenAICall):
    schema = TokensBody
    reply_schema = TokensReply
    id_prefix = "generate-tokens-"
    reply_object = chunk_object = "tokens"
    has_sglext = False

    def __init__(self, service: Service, body: TokensBody) -> None:
        super().__init__(service, body.flattened())
        sampling = body.sampling_params
        self._output_mode = body.output_mode
        self._top = 0 if sampling.logprobs is None and sampling.logprob_token_ids else sampling.logprobs
        self._opened = False
        ids = ids_of(service, body.token_ids, truncation=self._truncation(sampling.max_tokens))
        self._make_request([ids], sampling.max_tokens, self._top, sampling.prompt_logprobs)

    @staticmethod
    def fields(body: Any) -> Fields:
        sampling = body.sampling_params if isinstance(body, TokensBody) else body
        return {**OpenAICall.fields(sampling), "prompt": "token_ids"}

    def reply(self, deltas: list[Delta], serving: Serving) -> TokensReply:
        return self._named(self._whole_reply(deltas, serving, self._render), deltas[0])

    def chunks(self, deltas: list[Delta], serving: Serving) -> Iterator[object]:
        return (
            self._named(self._envelope([self._render(delta, serving)], serving), delta) for delta in deltas
        )

    def last_chunks(self, serving: Serving) -> Sequence[object]:
        return [self._named(chunk, None) for chunk in super().last_chunks(serving)]

    def _named(self, reply: Any, delta: Delta | None) -> TokensReply:
        if delta and not self._opened:
            self._opened = True
            reply.prompt_token_ids, reply.prompt_logprobs = self._prompt_extensions(delta)
        fields = asdict(reply)
        return TokensReply(**fields, request_id=self._id, output_mode=self._output_mode)

    def _render(self, delta: Delta, serving: Serving) -> TokensChoice:
        text = delta.text if self._output_mode == "text" else None
        logprobs = None if self._top is None else self._logprobs(delta, self._top)
        return self._choice(
            TokensChoice, delta, serving, token_ids=list(delta.ids), text=text, logprobs=logprobs
        )

    def _logprobs(self, delta: Delta, k: int) -> TokensLogprobs:
        def entries(some: range) -> list[ChosenToken]:
            tokens = zip(some, delta.ids[some.start : some.stop], strict=True)
            return [_entry(token, delta.scores, at, k, self._labels) for at, token in tokens]

        return TokensLogprobs(listed(len(delta.ids), 4 * (self.request.width + 1), entries))


def _entry(token: int, table: ScoreTable, at: int, k: int, labels: Labels) -> ChosenToken:
    row = ranked(token, table, at, k, labels)
    top = [Candidate(entry.decoded_token, other, entry.logprob, entry.rank) for other, entry in row.items()]
    return ChosenToken(labels[token], token, table.logprobs[at], table.ranks[at], top)
