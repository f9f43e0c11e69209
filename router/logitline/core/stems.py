"""Prompts that were tokenized from texts with a common part hold the ids of that part once."""

from array import array
from collections.abc import Sequence

import numpy as np

from logitline_protocol.shared import LARGE, Ids, SharedIds, compact_ids


class Stems:
    """For the prompts of one request. Its start and end are what all of them so far have in common."""

    def __init__(self) -> None:
        self._start: SharedIds | None = None
        self._end = SharedIds("i")

    def share(self, ids: Sequence[int]) -> Sequence[int]:
        if len(ids) < LARGE:
            return ids
        own = array("i", ids)
        if self._start is None:
            self._start = self._end = _run(own)
            return Ids(self._start)
        start, end = _common_length(self._start, own), _common_length(self._end[::-1], own[::-1])
        if start < len(self._start):
            self._start = _run(own[:start])
        if end < len(self._end):
            self._end = _run(own[len(own) - end :])
        if start + end <= len(own):
            return compact_ids(Ids(self._start, own[start : len(own) - end], self._end))
        if start >= end:
            return compact_ids(Ids(self._start, own[start:]))
        return compact_ids(Ids(own[: len(own) - end], self._end))


def _run(ids: "array[int]") -> SharedIds:
    run = SharedIds("i", ids)
    run.repeated = True
    return run


def _common_length(known: "array[int]", ids: "array[int]") -> int:
    """All of `known`, or else a round number, so that few prompts make a new run."""
    length = min(len(known), len(ids))
    unequal = np.flatnonzero(np.asarray(known[:length]) != np.asarray(ids[:length]))
    common = int(unequal[0]) if len(unequal) else length
    return common if common == len(known) else common - common % LARGE
