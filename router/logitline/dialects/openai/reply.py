"""The parts of a reply that completions, chats and /inference/v1/generate have in common."""

from collections import Counter
from collections.abc import Callable
from typing import Generic, Literal, TypeVar

from msgspec import UNSET, Struct, UnsetType

from logitline.core.request import Delta
from logitline.core.scores import ScoreTable
from logitline.core.serving import Serving
from logitline.dialects.replies.experts import ExpertsObject
from logitline.dialects.replies.prompt_logprobs import PackedLogprobs, PromptEntries
from logitline.fleet import Segment
from logitline_protocol.lines import Mode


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
    weight_versions: list[Segment] | None = None
    routed_experts: bytes | ExpertsObject | None = None


class SglangExtension(Struct):
    routed_experts: bytes  # of the first choice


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
    sglext: SglangExtension | None = None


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
