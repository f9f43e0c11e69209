"""The keys of BGEN, each with its rule, from which router and engine both derive their checks."""

from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from msgspec import Struct, structs

Mode = Literal["raw", "scaled", "processed"]
GrammarKind = Literal["json_schema", "regex", "choice", "lark", "ebnf", "composed"]
Specials = Literal["skip", "spell"]
Feature = Literal[
    "exact", "prompt", "ids", "beams", "grammar", "flush", "load", "share", "lark", "banned",
    "adapters", "stage", "experts", "live",
]  # fmt: skip

FLOAT32_MAX = 3.4e38
_COUNT = (0, 2**31 - 1)
_FINITE = (-FLOAT32_MAX, FLOAT32_MAX)


class Rule(NamedTuple):
    """A key at its default is not sent, and so meets every rule."""

    range: tuple[float, float] | None = None  # both ends are included, and NaN lies in none
    zero: bool = True  # whether it may be 0
    beams: bool = True  # whether a beam search, which runs on raw logprobs, can have it
    feature: Feature | None = None  # it goes only to engines that declare this; every new key has one


class Params(Struct, frozen=True, kw_only=True):
    """Together with the ids, these decide every bit of the reply."""

    seed: Annotated[int, Rule((-(2**63), 2**64 - 1))] = 0
    choice: Annotated[int, Rule(_COUNT)] = 0  # which of a request's n samples this is
    temperature: Annotated[float, Rule((0, FLOAT32_MAX))] = 1.0  # 0 is greedy
    top_k: Annotated[int, Rule(_COUNT, beams=False)] = 0  # 0 is off
    top_p: Annotated[float, Rule((0, 1), zero=False, beams=False)] = 1.0
    min_p: Annotated[float, Rule((0, 1), beams=False)] = 0.0
    repetition_penalty: Annotated[float, Rule((0, FLOAT32_MAX), zero=False, beams=False)] = 1.0
    frequency_penalty: Annotated[float, Rule(_FINITE, beams=False)] = 0.0
    presence_penalty: Annotated[float, Rule(_FINITE, beams=False)] = 0.0
    bias: Annotated[tuple[tuple[int, float], ...], Rule(beams=False)] = ()
    allowed: Annotated[tuple[int, ...], Rule(beams=False)] = ()  # empty allows every id
    # Each one's last id is masked after output that ends in the rest.
    banned: Annotated[tuple[tuple[int, ...], ...], Rule(beams=False, feature="banned")] = ()
    min_tokens: Annotated[int, Rule(_COUNT)] = 0  # stop_ids are masked until the output is this long
    stop_ids: tuple[int, ...] = ()  # the router adds the end-of-sequence ids; an engine adds none

    processor: Annotated[str, Rule(beams=False)] = ""
    processor_params: str = ""  # a JSON object
    grammar_kind: Annotated[GrammarKind | None, Rule(beams=False, feature="grammar")] = None
    grammar: str = ""  # its source; for `composed`, a JSON object {NAME: [KIND, SOURCE], ...}

    logprobs: Annotated[int | None, Rule(_COUNT)] = None  # LP lines, with this many alternatives
    mode: Annotated[Mode, Rule(beams=False)] = "raw"
    ids: Annotated[tuple[int, ...], Rule(feature="ids")] = ()  # reported on each LP and PLP, in this order
    prompt_logprobs: Annotated[int | None, Rule(_COUNT, feature="prompt")] = None  # PLP lines, likewise
    prompt_mode: Literal["raw", "scaled"] = "raw"
    prompt_start: int = 1  # the first position with a PLP line; position 0 has no logprob

    beams: Annotated[int, Rule((0, 1024), feature="beams")] = 0  # the width of a beam search; 0 samples
    length_penalty: Annotated[float, Rule((-32, 32))] = 1.0  # so length ** length_penalty fits float64
    beam_stops: tuple[str, ...] = ()  # texts that finish a beam, which only the search can act on
    beam_specials: Specials = "skip"  # special tokens, in the text that beam_stops see
    live: Annotated[int, Rule((0, 1), feature="live")] = 0  # 1 asks for a LIVE line at each step

    resume: Annotated[int, Rule(feature="exact")] = 0  # the last so many ids are output that was delivered
    salt: str = ""  # requests share cached pages only under an equal salt
    fingerprint: str = ""  # if given, an engine with another one answers ERR version
    adapter: Annotated[str, Rule(feature="adapters")] = ""  # the digest of one that this connection attached
    # EXP lines, from this position on.
    experts: Annotated[int | None, Rule(_COUNT, beams=False, feature="experts")] = None


def unannotated(annotation: Any) -> Any:
    return get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation


DEFAULTS = Params()
RULES: dict[str, Rule] = {
    key.name: get_args(key.type)[1] for key in structs.fields(Params) if get_origin(key.type) is Annotated
}
_NOT_FOR_BEAMS = [key for key, rule in RULES.items() if not rule.beams]


def against_beams(params: Params) -> str | None:
    """The first key that is set, and that a beam search cannot have."""
    return next((key for key in _NOT_FOR_BEAMS if getattr(params, key) != getattr(DEFAULTS, key)), None)


def without_prompt_logprobs(params: Params) -> Params:
    named = () if params.logprobs is None else params.ids
    return structs.replace(params, prompt_logprobs=None, prompt_mode="raw", prompt_start=1, ids=named)
