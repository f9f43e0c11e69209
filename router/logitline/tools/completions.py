"""What `bench` and `verify` send to any OpenAI-compatible server, and the parts of a reply that they read."""

import random
from typing import Any

from msgspec import Struct

# Each is one token, with the space before it, in the usual vocabularies.
_WORDS = """
    the of and to in is that it was for on are as with they at be this from have or by one had not but
    what all were when we there can an your which their said if do will each about how up out them then
    she many some so these would other into has more her two like him see time could no make than first
    been its who now people my made over did down only way find use may water long little very after words
    called just where most know
    """.split()  # noqa: SIM905


def random_text(rng: random.Random, tokens: int) -> str:
    return "".join(" " + word for word in rng.choices(_WORDS, k=tokens))


def route(chat: bool) -> str:
    return "/v1/chat/completions" if chat else "/v1/completions"


def prompt_fields(prompt: str, logprobs: int | None, chat: bool) -> dict[str, Any]:
    if chat:
        asked = {} if logprobs is None else {"logprobs": True, "top_logprobs": logprobs}
        return {"messages": [{"role": "user", "content": prompt}], **asked}
    return {"prompt": prompt} if logprobs is None else {"prompt": prompt, "logprobs": logprobs}


class Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Entry(Struct):
    token: str = ""
    logprob: float | None = None
    id: int | None = None
    top_logprobs: list["Entry"] | None = None


class Logprobs(Struct):
    """Parallel arrays for a completion; `content` for a chat, and from llama.cpp for both."""

    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None
    content: list[Entry] | None = None


class Choice(Struct):
    text: str | None = None
    logprobs: Logprobs | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None


class Completion(Struct):
    choices: list[Choice]
    usage: Usage | None = None
    system_fingerprint: str | None = None


class Delta(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class ChunkChoice(Struct):
    text: str | None = None
    delta: Delta | None = None
    finish_reason: str | None = None

    @property
    def has_text(self) -> bool:
        delta = self.delta or Delta()
        return bool(self.text or delta.content or delta.reasoning_content or delta.reasoning)


class Chunk(Struct):
    choices: list[ChunkChoice] | None = None
    usage: Usage | None = None
    error: Any = None
