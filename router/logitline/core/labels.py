"""The probability that a prompt goes on with each of some labels, of one token or several."""

import math
from collections.abc import Iterator, Sequence

from logitline.core.request import Delta, Item
from logitline.errors import RequestError
from logitline_protocol.lines import Params
from logitline_protocol.shared import Ids, shared, shared_ids

Label = tuple[int, ...]


class LabelSet:
    """One step answers all labels of one token. Each longer label is scored as the end of the prompt."""

    def __init__(self, labels: Sequence[Label], salt: str = "", adapter: str = "") -> None:
        self.labels, self._salt, self._adapter = labels, shared(salt), adapter
        self._single = shared(tuple(label[0] for label in labels if len(label) == 1))
        self._longer = [shared_ids(list(label)) for label in labels if len(label) > 1]
        self.sequences = len(self._longer) + bool(self._single)  # for each prompt

    def items(self, prompt: Sequence[int]) -> list[Item]:
        prompt = shared_ids(prompt) if self.sequences > 1 else prompt
        choosing = Params(temperature=0, logprobs=0, ids=self._single, salt=self._salt, adapter=self._adapter)
        scoring = Params(prompt_logprobs=0, prompt_start=len(prompt), salt=self._salt, adapter=self._adapter)
        first = [Item(prompt, 1, choosing)] if self._single else []
        return first + [Item(Ids(prompt, label), 0, scoring) for label in self._longer]

    def logprobs(self, deltas: Iterator[Delta]) -> list[float]:
        """Takes from `deltas` the results of one prompt's items."""
        single = iter(next(deltas).scores.named_logprobs if self._single else ())
        return [
            next(single) if len(label) == 1 else math.fsum(_prompt_logprobs(next(deltas)))
            for label in self.labels
        ]


def check_answered(deltas: list[Delta]) -> None:
    if any(delta.finish and delta.finish.reason == "abort" for delta in deltas):
        raise RequestError("The request was aborted before it had an answer.", status=409, code="aborted")


def without_extensions(labels: Sequence[Label], logprobs: Sequence[float]) -> list[float]:
    """Make the labels exclusive: a reply that starts with "10" does not also count for "1"."""
    lost = [0.0] * len(labels)
    for parent, logprob in zip(_parents(labels), logprobs, strict=True):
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


def _parents(labels: Sequence[Label]) -> list[int | None]:
    """For each label, the place of the longest other one that it starts with."""
    parents: list[int | None] = [None] * len(labels)
    ancestors: list[int] = []
    for place in sorted(range(len(labels)), key=labels.__getitem__):
        while ancestors and labels[ancestors[-1]] != labels[place][: len(labels[ancestors[-1]])]:
            ancestors.pop()
        parents[place] = ancestors[-1] if ancestors else None
        ancestors.append(place)
    return parents


def _prompt_logprobs(delta: Delta) -> Sequence[float]:
    assert delta.prompt_scores is not None
    return delta.prompt_scores.logprobs
