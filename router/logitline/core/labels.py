"""The probability that a prompt goes on with each of some labels, of one token or several."""

import math
from collections.abc import Iterator, Sequence

from logitline.core.request import Delta, Item
from logitline.errors import RequestError
from logitline_protocol.lines import Params

Label = tuple[int, ...]


def sequences_needed(labels: Sequence[Label]) -> int:
    longer = sum(len(label) > 1 for label in labels)
    return longer + (longer < len(labels))


def label_items(prompt: list[int], labels: Sequence[Label], salt: str = "") -> list[Item]:
    """One step answers all labels of one token. Each longer label is scored as the end of the prompt."""
    single = tuple(label[0] for label in labels if len(label) == 1)
    items = [Item(prompt, 1, Params(temperature=0, logprobs=0, ids=single, salt=salt))] if single else []
    scoring = Params(prompt_logprobs=0, prompt_start=len(prompt), salt=salt)
    return items + [Item([*prompt, *label], 0, scoring) for label in labels if len(label) > 1]


def label_logprobs(labels: Sequence[Label], deltas: Iterator[Delta]) -> list[float]:
    """Takes from `deltas` the results of the items that `label_items` made for these labels."""
    has_single = any(len(label) == 1 for label in labels)
    single = iter(_finished(next(deltas)).scores[0].named_logprobs if has_single else ())
    return [
        next(single)
        if len(label) == 1
        else math.fsum(scores.logprob for scores in _finished(next(deltas)).prompt_scores or ())
        for label in labels
    ]


def without_extensions(labels: Sequence[Label], logprobs: Sequence[float]) -> list[float]:
    """Make the labels exclusive: a reply that starts with "10" does not also count for "1"."""
    places = {label: place for place, label in enumerate(labels)}
    lost = [0.0] * len(labels)
    for label, logprob in zip(labels, logprobs, strict=True):
        prefixes = (label[:length] for length in range(len(label) - 1, 0, -1))
        parent = next((places[prefix] for prefix in prefixes if prefix in places), None)
        if parent is not None:
            lost[parent] += math.exp(min(logprob - logprobs[parent], 0))
    return [
        logprob + math.log1p(-share) if share < 1 else -math.inf
        for logprob, share in zip(logprobs, lost, strict=True)
    ]


def softmax(logprobs: Sequence[float]) -> list[float]:
    best = max(logprobs)
    weights = [math.exp(logprob - best) for logprob in logprobs]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


def _finished(delta: Delta) -> Delta:
    if delta.finish and delta.finish.reason == "abort":
        raise RequestError("The request was aborted before it had an answer.", status=409, code="aborted")
    return delta
