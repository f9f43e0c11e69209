"""Which weights and adapters made each token of a request."""

import hashlib
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from msgspec import Struct


class Adapter(NamedTuple):
    name: str
    path: str
    digest: str


class Segment(Struct):
    """The output tokens from `start` up to `end`."""

    version: str
    system_fingerprint: str
    start: int
    end: int


class Binding(Struct, frozen=True):
    weight_version: str
    fingerprint: str  # of the weights alone
    adapters: Mapping[str, Adapter]
    starts: Sequence[int] = ()  # how many tokens each sequence had before; empty for a request's first

    def fingerprint_with(self, adapter: str) -> str:
        if not adapter:
            return self.fingerprint
        return hashlib.sha256(f"{self.fingerprint} {self.adapters[adapter].digest}".encode()).hexdigest()[:16]


def segments(bindings: Sequence[Binding], sequence: int, adapter: str, tokens: int) -> list[Segment]:
    """Of a sequence's first so many tokens. Without any, there is one that is empty."""
    starts = [min(each.starts[sequence], tokens) if each.starts else 0 for each in bindings]
    spans = zip(bindings, starts, [*starts[1:], tokens], strict=True)
    found = [Segment(b.weight_version, b.fingerprint_with(adapter), start, end) for b, start, end in spans]
    filled = [segment for segment in found if segment.start < segment.end] or found[:1]
    runs = [[*run] for _, run in groupby(filled, lambda each: (each.version, each.system_fingerprint))]
    return [Segment(run[0].version, run[0].system_fingerprint, run[0].start, run[-1].end) for run in runs]
