"""What replicas can do: narrowed by the config, and summed up over the fleet."""

from collections.abc import Collection, Iterable
from typing import get_args

from msgspec.structs import replace

from logitline.config import ReplicaGroup
from logitline.errors import RequestError
from logitline_protocol.capabilities import Unmet, unmet
from logitline_protocol.lines import Begin, Feature, LogprobSupport, Ready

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
    )


def first_unmet(ready: Ready, begins: Iterable[Begin]) -> Unmet | None:
    checked = None
    for begin in begins:
        # Another choice of the same prompt is not worth another pass over its ids.
        same = begin.max_new, begin.ids, replace(begin.params, choice=0)
        if same != checked and (problem := unmet(ready, begin)) is not None:
            return problem
        checked = same
    return None


def other_model(ready: Ready, vocab: int | None) -> str | None:
    """Why the router's tokenizer would give this replica's ids the wrong text, as far as READY can tell."""
    # A path may differ from machine to machine, and an engine that names no model may have none.
    if ready.model and vocab is not None and ready.vocab != vocab:
        return f"it serves {ready.model}, with {ready.vocab} token ids, and the router's model has {vocab}"
    return None


def refusal(problems: Iterable[Unmet]) -> RequestError:
    """The 400 for a request that each kind of replica has its own reason not to serve."""
    distinct = {problem.text: problem.key for problem in problems}
    if len(distinct) == 1:
        [(text, key)] = distinct.items()
        return RequestError(text, param=key)
    text = "No replica can serve all of this request: " + " / ".join(distinct)
    return RequestError(text, param=next(iter(distinct.values())))
