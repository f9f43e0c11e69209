"""Large values that many sequences of one request have in common, so that each is held and checked once."""

from array import array
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, TypeVar, cast, final, overload

Value = TypeVar("Value")
Result = TypeVar("Result")

# Below this length a value costs less to repeat than to keep track of.
LARGE = 128


class SharedTuple(tuple[Any, ...]):
    pass


class SharedText(str):
    pass


class SharedIds(array):  # type: ignore[type-arg]
    repeated = False  # whether several sequences have it, so that it is worth a SHARE


SHARED = (SharedTuple, SharedText, SharedIds)


def shared(value: Value) -> Value:
    """An equal tuple or text, marked as shared if it is large."""
    if not value or isinstance(value, SHARED):
        return value
    if isinstance(value, tuple):
        size = sum(map(len, value)) if isinstance(value[0], str) else len(value)
        return cast(Value, SharedTuple(value) if size >= LARGE else value)
    if isinstance(value, str) and len(value) >= LARGE:
        return cast(Value, SharedText(value))
    return value


def derived(value: Value, compute: Callable[..., Result], *arguments: Hashable) -> Result:
    """`compute(value, *arguments)`. A shared value keeps the result, which therefore must not be changed."""
    if not isinstance(value, SHARED):
        return compute(value, *arguments)
    known: dict[Any, Result] = vars(value).setdefault("known", {})
    if (key := (compute, *arguments)) not in known:
        known[key] = compute(value, *arguments)
    return known[key]


@final  # so `type(ids) is Ids` will do, where isinstance would go through the abstract base
class Ids(Sequence[int]):
    """Token ids as runs, which other prompts may have too. It reads like a list, and its slices are lists."""

    __slots__ = ("_length", "runs")

    def __init__(self, *runs: Sequence[int]) -> None:
        self.runs: tuple[Sequence[int], ...] = tuple([run for each in runs for run in runs_of(each) if run])
        self._length = sum(map(len, self.runs))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.runs)

    @overload
    def __getitem__(self, place: int) -> int: ...

    @overload
    def __getitem__(self, place: slice) -> list[int]: ...

    def __getitem__(self, place: int | slice) -> int | list[int]:
        if isinstance(place, int):
            return self[place : place + 1 or None][0]
        start, stop, step = place.indices(self._length)
        if step != 1:
            return list(self)[place]
        found: list[int] = []
        for run in self.runs:
            found += run[max(start, 0) : max(stop, 0)]
            start, stop = start - len(run), stop - len(run)
        return found

    def __add__(self, other: Sequence[int]) -> "Ids":
        return Ids(self, list(other))

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        if not isinstance(other, list | Ids) or len(other) != self._length:
            return False
        # Prompts that share a start differ near the end.
        return self[-LARGE:] == other[-LARGE:] and list(self) == list(other)


def runs_of(ids: Sequence[int]) -> Iterable[Sequence[int]]:
    return ids.runs if type(ids) is Ids else (ids,)


def compact_ids(ids: Sequence[int]) -> Sequence[int]:
    """Equal ids, whose long runs are arrays. They must fit 32 bits."""
    if len(ids) < LARGE:
        return ids if isinstance(ids, list) else list(ids)
    runs = runs_of(ids)
    return Ids(
        *(SharedIds("i", run) if type(run) is not SharedIds and len(run) >= LARGE else run for run in runs)
    )


def shared_ids(ids: Sequence[int]) -> Sequence[int]:
    """The same, for ids that several sequences will have."""
    ids = compact_ids(ids)
    for run in runs_of(ids):
        if isinstance(run, SharedIds) and len(run) >= LARGE:
            run.repeated = True
    return ids


def outside(ids: Sequence[int], vocab: int) -> bool:
    """Whether any id is not one of so many."""
    if type(ids) is Ids:
        return any(outside(run, vocab) for run in ids.runs)
    return derived(ids, _outside, vocab) if len(ids) >= LARGE else _outside(ids, vocab)


def _outside(ids: Sequence[int], vocab: int) -> bool:
    return bool(ids) and (min(ids) < 0 or max(ids) >= vocab)
