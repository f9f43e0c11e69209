"""Check items against the limits and the model, and turn them into sequences."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from logitline.core.request import CONTEXT_EXCEEDED, Fields, Item, Request
from logitline.errors import RequestError
from logitline.limits import Limits
from logitline_protocol.capabilities import biased_ids
from logitline_protocol.lines import Begin, Ready
from logitline_protocol.params import Params, against_beams, without_prompt_logprobs
from logitline_protocol.shared import compact_ids, derived, outside, shared_ids


def make_request(items: list[Item], fields: Fields, limits: Limits, model: Ready) -> Request:
    """Raises a RequestError whose `param` is a key of Fields."""
    check_limit(sum([item.n for item in items]), limits, "max_sequences", "n")
    begins: list[Begin] = []
    values = width = experts = 0
    open_ended = False
    checked: Params | None = None
    for item in items:
        params = item.params
        check_ids(item.ids, model.vocab, "prompt")
        item.ids = shared_ids(item.ids) if item.n > 1 and not params.beams else compact_ids(item.ids)
        output_width = _values_per_position(params.logprobs, params)
        prompt_width = _values_per_position(params.prompt_logprobs, params)
        width = max(width, output_width, prompt_width)
        scored = (len(item.ids) - params.prompt_start) * prompt_width
        values += item.n * (scored or len(item.ids) * item.echoed)
        max_new = _fit_context(len(item.ids), item.max_new, model.ctx)
        open_ended |= item.max_new is None
        if item.max_new is None and output_width:
            # Nobody asked for a reply that fills the context, so the limit ends it instead of refusing it.
            max_new = min(max_new, max((limits.max_logprob_values - values) // (item.n * output_width), 1))
        values += item.n * max_new * output_width
        if params.experts is not None:
            experts += item.n * _expert_ids(item, params.experts, max_new, model)
            check_limit(experts, limits, "max_expert_ids", "experts")
        if params is not checked:
            _check_options(item, max_new, limits, model.vocab)
            if params.beams:
                _check_beams(params, max_new, fields.get("beams", "beams"))
            checked = params
        begins += _sequences(item, max_new, len(begins))
    if values > limits.max_logprob_values:
        raise RequestError(
            f"The reply could hold {values} logprobs and echoed tokens, above the limit of "
            f"{limits.max_logprob_values} (max_logprob_values). "
            "Ask for fewer prompts, tokens or alternatives.",
            param="logprobs" if items[0].params.logprobs is not None else "prompt_logprobs",
        )
    return Request(items, begins, fields, width, open_ended)


def _sequences(item: Item, max_new: int, first_slot: int) -> list[Begin]:
    params = item.params
    begins = [Begin(first_slot, max_new, item.ids, params)]
    if item.n > 1 and not params.beams:
        unscored = without_prompt_logprobs(params)  # the first choice's serve them all
        for choice in range(1, item.n):
            begins.append(Begin(first_slot + choice, max_new, item.ids, replace(unscored, choice=choice)))
    return begins


def check_limit(count: int, limits: Limits, limit: str, param: str) -> None:
    if count > getattr(limits, limit):
        raise RequestError(f"{count} is above the limit of {getattr(limits, limit)} ({limit}).", param=param)


def check_ids(ids: Sequence[int], vocab: int, param: str) -> None:
    if ids and outside(ids, vocab):
        stranger = next(token for token in ids if not 0 <= token < vocab)
        raise RequestError(f"Token id {stranger} is outside the vocabulary, 0 to {vocab - 1}.", param=param)


def context_exceeded(context: int, detail: str) -> RequestError:
    return RequestError(
        f"This model's maximum context length is {context} tokens, but {detail}.",
        param="prompt",
        code=CONTEXT_EXCEEDED,
    )


def check_prompt_length(length: int, context: int) -> None:
    if length == 0:
        raise RequestError("A prompt needs at least one token.", param="prompt")
    if length > context:
        raise context_exceeded(context, f"the prompt has {length} tokens")


def _fit_context(length: int, max_new: int | None, context: int) -> int:
    check_prompt_length(length, context)
    if max_new is None:
        return max(context - length, 1)
    # Evaluation clients score a prompt that fills the context by asking for one token.
    if max_new > 1 and length + max_new > context:
        raise context_exceeded(
            context, f"you asked for {length + max_new}: {length} in the prompt and {max_new} for the output"
        )
    return max_new


def _values_per_position(top: int | None, params: Params) -> int:
    return 0 if top is None else 1 + top + len(params.ids)


def _expert_ids(item: Item, start: int, max_new: int, model: Ready) -> int:
    if not model.routing:
        raise RequestError(
            "This needs a mixture of experts, on replicas that declare `experts`.", param="experts"
        )
    if start > len(item.ids):
        raise RequestError(f"{start} is past the prompt's {len(item.ids)} tokens.", param="experts_start")
    return (len(item.ids) + max_new - start) * math.prod(model.routing)


def _check_options(item: Item, max_new: int, limits: Limits, vocab: int) -> None:
    params = item.params
    check_limit(item.n, limits, "max_n", "n")
    if stops := item.text.stops:
        check_limit(len(stops), limits, "max_stop_strings", "stops")
        check_limit(max(map(len, stops)), limits, "max_stop_length", "stops")
    if params.ids:
        check_limit(len(params.ids), limits, "max_named_ids", "ids")
        check_ids(params.ids, vocab, "ids")
    check_ids(params.allowed, vocab, "allowed")
    check_ids(params.stop_ids, vocab, "stop_ids")
    if params.bias:
        check_ids(derived(params.bias, biased_ids), vocab, "bias")
    if params.min_tokens > max_new:
        raise RequestError(
            f"{params.min_tokens} is more than the {max_new} tokens that the output may have.",
            param="min_tokens",
        )


def _check_beams(params: Params, max_new: int, field: str) -> None:
    conflict = against_beams(params)
    if max_new == 0:
        conflict = "max_new"
    elif params.temperature not in (0, 1):  # which an engine would ignore
        conflict = "temperature"
    if conflict:
        raise RequestError(
            f"This value cannot be combined with `{field}`, which extends the prompt by the "
            "model's raw logprobs alone. Leave one of the two out.",
            param=conflict.removesuffix("_kind"),
        )
