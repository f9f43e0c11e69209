"""Everything that a BGEN must satisfy before an engine, whose kernels check nothing, may see it."""

import re
from collections.abc import Iterator

import msgspec

from logitline_protocol.capabilities import texts_of, unmet
from logitline_protocol.lines import Begin, Error, Ready
from logitline_protocol.params import DEFAULTS, FLOAT32_MAX, RULES, Params, against_beams
from logitline_protocol.shared import derived

_SURROGATE = re.compile("[\ud800-\udfff]")

_RANGES = [(key, *rule.range, rule.zero) for key, rule in RULES.items() if rule.range]


def refusal(ready: Ready, begin: Begin) -> Error | None:
    """The ERR line that answers this BGEN, or None if the engine can take it."""
    if begin.params.fingerprint not in ("", ready.fingerprint):
        return Error(begin.slot, "version", f"this engine's fingerprint is {ready.fingerprint}")
    if fault := next(_faults(begin), None):
        return Error(begin.slot, "invalid", fault)
    if lack := unmet(ready, begin):
        return Error(begin.slot, "invalid", f"{lack.key}: {lack.text}")
    return None


def _faults(begin: Begin) -> Iterator[str]:
    params = begin.params
    for key, low, high, may_be_zero in _RANGES:
        value = getattr(params, key)
        if value is not None and not low <= value <= high:
            yield f"{key} must be from {low} to {high}"
        if not may_be_zero and value == 0:
            yield f"{key} must be above 0"
    if not begin.ids:
        yield "the prompt is empty"
    if not 0 <= params.resume <= min(len(begin.ids) - 1, begin.max_new):
        yield "resume must be at most max_new, and leave a prompt of at least one id"
    if not 1 <= params.prompt_start <= len(begin.ids) - params.resume:
        yield "prompt_start must be from 1 to the length of the prompt"
    yield from derived(params.bias, _bias_faults)
    if not derived(params.banned, all):
        yield "banned holds an empty sequence"
    if params.beams and (params.resume or not begin.max_new):
        yield "beams needs max_new of at least 1, and cannot resume"
    if params.live and not params.beams:
        yield "live needs beams"
    if params.beams and (conflict := against_beams(params)):
        yield f"beams search on raw logprobs, and cannot be combined with {conflict}"
    yield from _text_faults(params)


def _bias_faults(bias: tuple[tuple[int, float], ...]) -> list[str]:
    if not all(abs(value) <= FLOAT32_MAX for _, value in bias):
        return ["bias values must be finite as float32"]
    return ["bias names an id twice"] if len(dict(bias)) < len(bias) else []


def _text_faults(params: Params) -> Iterator[str]:
    for key, text in texts_of(params):
        if derived(text, _SURROGATE.search):
            yield f"{key} is not valid Unicode"
    if params.grammar and params.grammar_kind is None:
        yield "grammar needs grammar_kind"
    if "" in params.beam_stops or (params.beam_stops and not params.beams):
        yield "beam_stops needs beams, and no text in it may be empty"
    if params.beam_specials != DEFAULTS.beam_specials and not params.beam_stops:
        yield "beam_specials needs beam_stops"
    if params.processor_params and not derived(params.processor_params, _is_json_object):
        yield "processor_params must be a JSON object"


def _is_json_object(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=dict)
    except (ValueError, RecursionError):
        return False
    return True
