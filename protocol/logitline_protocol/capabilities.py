"""Whether what an engine declares in READY is enough for a BGEN."""

from itertools import chain
from operator import attrgetter
from typing import get_args

from msgspec import Struct

from logitline_protocol.lines import Begin, Ready
from logitline_protocol.params import DEFAULTS, RULES, Feature, GrammarKind, Params
from logitline_protocol.shared import derived, outside, shared

# In characters. It keeps a BGEN within the size of a line, however its texts are encoded.
MAX_TEXT = 2**19
_LARK_KINDS: tuple[GrammarKind, ...] = ("lark", "ebnf", "composed")
_GATED = [(key, feature) for feature in get_args(Feature) for key in RULES if RULES[key].feature == feature]
_gated_values = attrgetter(*(key for key, _ in _GATED))
_NOT_SET = _gated_values(DEFAULTS)
_SUBJECTS: dict[Feature, str] = {
    "exact": "Resuming a reply needs",
    "prompt": "Prompt logprobs need",
    "ids": "Logprobs of named ids need",
    "beams": "Beam search needs",
    "live": "Streaming a beam search needs",
    "grammar": "Structured output needs",
    "lark": "A Lark, EBNF or composed grammar needs",
    "banned": "Banned words need",
    "adapters": "An adapter needs",
    "experts": "Routed experts need a mixture of experts and",
}


class Unmet(Struct, frozen=True):
    key: str  # the BGEN key concerned, or "prompt" or "max_new" for the fields without one
    text: str


def unmet(ready: Ready, begin: Begin) -> Unmet | None:
    """Why this engine cannot serve the request, or None if it can."""
    return (
        _context(ready, begin)
        or _logprobs(ready, begin)
        or _features(ready, begin.params)
        or _vocabulary(ready, begin)
        or _text_sizes(begin.params)
    )


def _context(ready: Ready, begin: Begin) -> Unmet | None:
    prompt = len(begin.ids) - begin.params.resume
    if prompt + (begin.max_new or 1) - 1 <= ready.ctx:
        return None
    limit = f"This model's maximum context length is {ready.ctx} tokens, but the prompt has {prompt}"
    if prompt > ready.ctx:
        return Unmet("prompt", f"{limit}. Shorten the prompt.")
    room = ready.ctx - prompt + 1
    return Unmet("max_new", f"{limit} and {begin.max_new} more were asked for. Ask for at most {room}.")


def _logprobs(ready: Ready, begin: Begin) -> Unmet | None:
    params = begin.params
    for key, top in (("logprobs", params.logprobs), ("prompt_logprobs", params.prompt_logprobs)):
        if top is None:
            continue
        if ready.logprobs == "none":
            return Unmet(
                key,
                "Logprobs were asked for, but the replica declares logprobs=none. "
                "Leave them out, or add a replica with logprobs=all.",
            )
        if top > ready.max_top:
            return Unmet(
                key,
                f"{top} top logprobs were asked for, but the replica declares max_top={ready.max_top}. "
                f"Ask for at most {ready.max_top}.",
            )
    if params.logprobs is not None and ready.logprobs == "first" and begin.max_new - params.resume > 1:
        return Unmet(
            "logprobs",
            f"Logprobs were asked for on a reply of up to {begin.max_new} tokens, but the replica declares "
            f"logprobs=first with slots={ready.slots}: only the first token has them. "
            "Ask for one token (max_tokens=1), leave logprobs out, or add a replica with logprobs=all.",
        )
    return None


def _features(ready: Ready, params: Params) -> Unmet | None:
    if (values := _gated_values(params)) != _NOT_SET:
        for (key, feature), value, default in zip(_GATED, values, _NOT_SET, strict=True):
            if value != default and feature not in ready.features:
                return _lacking(key.removesuffix("_kind"), feature)
        if params.grammar_kind in _LARK_KINDS and "lark" not in ready.features:
            return _lacking("grammar", "lark")
    if params.processor and params.processor not in ready.processors:
        return Unmet(
            "processor",
            f"No logit processor is registered as {params.processor[:80]!r} "
            f"(registered: {', '.join(sorted(ready.processors)) or 'none'}). "
            "Register it when the server starts.",
        )
    return None


def _lacking(key: str, feature: Feature) -> Unmet:
    subject = _SUBJECTS.get(feature, "This needs")
    return Unmet(
        key,
        f"{subject} the feature '{feature}', which the replica does not declare. "
        "Leave that out, or add a replica that has it.",
    )


def _vocabulary(ready: Ready, begin: Begin) -> Unmet | None:
    params = begin.params
    for key, ids in (
        ("prompt", begin.ids),
        ("stop_ids", params.stop_ids),
        ("allowed", params.allowed),
        ("ids", params.ids),
        ("bias", derived(params.bias, biased_ids) if params.bias else ()),
        ("banned", derived(params.banned, _banned_ids) if params.banned else ()),
    ):
        if ids and outside(ids, ready.vocab):
            return Unmet(key, f"A token id is outside the vocabulary. Use ids from 0 to {ready.vocab - 1}.")
    return None


def biased_ids(bias: tuple[tuple[int, float], ...]) -> tuple[int, ...]:
    return shared(tuple(token for token, _ in bias))


def _banned_ids(banned: tuple[tuple[int, ...], ...]) -> tuple[int, ...]:
    return shared(tuple(chain.from_iterable(banned)))


def texts_of(params: Params) -> tuple[tuple[str, str], ...]:
    """The free text in a BGEN, by key."""
    return (
        ("grammar", params.grammar),
        ("processor_params", params.processor_params),
        ("salt", params.salt),
        ("beam_stops", derived(params.beam_stops, _joined) if params.beam_stops else ""),
    )


def _joined(texts: tuple[str, ...]) -> str:
    return shared(",".join(texts))


def _text_sizes(params: Params) -> Unmet | None:
    for key, text in texts_of(params):
        if text and len(text) > MAX_TEXT:
            return Unmet(key, f"The text has {len(text)} characters. Shorten it to {MAX_TEXT}.")
    return None
