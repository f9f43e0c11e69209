"""What replicas can do: narrowed by the config, and summed up over the fleet."""

from collections.abc import Collection, Iterable, Sequence
from operator import is_
from typing import get_args

from msgspec.structs import astuple, replace

from logitline.config import ReplicaGroup
from logitline.errors import RequestError
from logitline_protocol.capabilities import Unmet, unmet
from logitline_protocol.lines import Begin, Feature, LogprobSupport, Ready
from logitline_protocol.shared import outside

_LOGPROB_ORDER: tuple[LogprobSupport, ...] = ("none", "first", "all")
_UNBOUNDED = 2**31


def narrowed(ready: Ready, group: ReplicaGroup) -> Ready:
    """The config can take capabilities away, and never adds one."""
    return replace(
        ready,
        slots=ready.slots if group.slots is None else min(ready.slots, group.slots),
        ctx=min(ready.ctx, group.context or _UNBOUNDED),
        max_top=ready.max_top if group.max_top is None else min(ready.max_top, group.max_top),
        logprobs=min(ready.logprobs, group.logprobs or "all", key=_LOGPROB_ORDER.index),
        features=ready.features if group.features is None else ready.features & group.features,
    )


def at_most(group: ReplicaGroup, known: Ready | None, processors: Iterable[str]) -> Ready:
    """The most that a replica of this group can turn out to declare, given what the others did."""
    everything = Ready(
        slots=_UNBOUNDED,
        ctx=_UNBOUNDED,
        vocab=known.vocab if known else _UNBOUNDED,
        logprobs="all",
        max_top=_UNBOUNDED,
        features=frozenset(get_args(Feature)),
        processors=frozenset(processors) | (known.processors if known else frozenset()),
    )
    return narrowed(everything, group)


def widest(declarations: Collection[Ready]) -> Ready:
    return replace(
        next(iter(declarations)),
        slots=max(ready.slots for ready in declarations),
        ctx=max(ready.ctx for ready in declarations),
        vocab=max(ready.vocab for ready in declarations),
        max_top=max(ready.max_top for ready in declarations),
        logprobs=max((ready.logprobs for ready in declarations), key=_LOGPROB_ORDER.index),
        features=frozenset(feature for ready in declarations for feature in ready.features),
        processors=frozenset(name for ready in declarations for name in ready.processors),
        routing=max(ready.routing for ready in declarations),
    )


def first_unmet(ready: Ready, begins: Sequence[Begin]) -> Unmet | None:
    """Most sequences of a request differ only in their draw and their prompt, which is quicker to check."""
    if len(begins) == 1:
        return unmet(ready, begins[0])
    passed: tuple[object, ...] = ()
    max_new = longest = -1
    for begin in begins:
        keys = astuple(replace(begin.params, seed=0, choice=0))
        if begin.max_new != max_new or not all(map(is_, keys, passed)):  # comparing would read shared values
            passed, max_new, longest = keys, begin.max_new, -1
        if len(begin.ids) > longest or outside(begin.ids, ready.vocab):
            if problem := unmet(ready, begin):
                return problem
            longest = len(begin.ids)
    return None


class Needs:
    """Which replicas can serve a request. Equal declarations are judged once."""

    def __init__(self, begins: list[Begin], open_ended: bool) -> None:
        self._begins = begins
        self._verdicts: dict[Ready, Unmet | None] = {}
        # In which each sequence can start and pass its `min_tokens`. A beam search cannot be resumed.
        self._least_context = _UNBOUNDED
        if open_ended and not any(begin.params.beams for begin in begins):
            lengths = (len(begin.ids) + max(begin.params.min_tokens - 1, 0) for begin in begins)
            self._least_context = max(lengths, default=0)

    def unmet(self, ready: Ready) -> Unmet | None:
        if ready not in self._verdicts:
            self._verdicts[ready] = first_unmet(ready, self._begins)
        return self._verdicts[ready]

    def allow(self, ready: Ready, others: Iterable[Ready]) -> bool:
        """A context may be too short for an open-ended reply, if one of the others can take over."""
        if self.unmet(ready) is None:
            return True
        if ready.ctx < self._least_context or "exact" not in ready.features:
            return False
        return self.unmet(replace(ready, ctx=_UNBOUNDED)) is None and any(
            same_weights(ready, other) and "exact" in other.features and self.unmet(other) is None
            for other in others
        )


def same_weights(one: Ready, other: Ready) -> bool:
    return one.fingerprint == other.fingerprint and one.weight_version == other.weight_version


def unavailable() -> RequestError:
    text = "No replica that can serve this request is up. Try again shortly."
    return RequestError(text, status=503, code="no_replica", retry_after=5)


def refusal(problems: Iterable[Unmet]) -> RequestError:
    """The 400 for a request that each kind of replica has its own reason not to serve."""
    distinct = {problem.text: problem.key for problem in problems}
    if len(distinct) == 1:
        [(text, key)] = distinct.items()
        return RequestError(text, param=key)
    text = "No replica can serve all of this request: " + " / ".join(distinct)
    return RequestError(text, param=next(iter(distinct.values())))
