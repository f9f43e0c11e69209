"""Where the CPU keeps keys, values, stashed values, routings and recurrences, all in float32."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from logitline_worker.backends.cpu.memory import release, reserve
from logitline_worker.backends.cpu.simd import LANES
from logitline_worker.backends.cpu.tile import PANEL
from logitline_worker.backends.interface import Capacity, PageCopy
from logitline_worker.backends.passes import Layout
from logitline_worker.graph.state import PAGE_SIZE, KeyValues, Recurrence, Routing

_SPREAD_FLOATS = 1024


def head_floats(state: KeyValues) -> int:
    """Of one head's keys, or values, in a page."""
    return (state.head_size + -state.head_size % PANEL) * PAGE_SIZE


def _sizes(layout: Layout) -> dict[str, dict[object, int]]:
    """For each part of the cache, the floats of each thing in one of its units. A stash goes by its place."""

    def of(states: tuple[KeyValues, ...]) -> dict[object, int]:
        return {state: 2 * state.heads * head_floats(state) for state in states}

    stashes = {place: PAGE_SIZE * (width + -width % LANES) for place, width in enumerate(layout.stashed)}
    routings = {Routing: PAGE_SIZE * sum(routing.chosen for routing in layout.routings)}
    return {
        "pages": of(layout.paged) | stashes | routings,
        "window_pages": of(layout.windowed),
        "states": {state: state.size + -state.size % LANES for state in layout.recurrences},
    }


def unit_bytes(layout: Layout) -> Capacity:
    """Odd multiples of 4 KiB, so that one head's pages spread over all the sets of the L2 cache."""
    floats = (sum(sizes.values()) for sizes in _sizes(layout).values())
    return Capacity(*(count and 4 * _SPREAD_FLOATS * (-(-count // _SPREAD_FLOATS) | 1) for count in floats))


class CpuCache:
    """A page holds all its layers together, so the pages in use are one run of memory.

    A head's keys are [dimension, position] there, and its values [panel of 32 dimensions, position, 32].
    Both are then panels like a weight matrix's, and attention is two calls of the same micro-kernel.
    """

    def __init__(self, layout: Layout, capacity: Capacity) -> None:
        self.layout = layout
        self.units: dict[str, NDArray[np.float32]] = {}
        self._blocks: dict[str, Any] = {}
        self._places: dict[object, NDArray[np.float32]] = {}
        for (part, sizes), count, size in zip(
            _sizes(layout).items(), capacity, unit_bytes(layout), strict=True
        ):
            block = self._blocks[part] = reserve(count * size, huge=True)
            units = self.units[part] = np.frombuffer(block, np.float32, count * size // 4).reshape(
                count, size // 4
            )
            for (thing, floats), end in zip(sizes.items(), accumulate(sizes.values()), strict=True):
                self._places[thing] = units[:, end - floats : end]
        # A position's routings lie together, since they are read together.
        self._routed = self._places[Routing].reshape(capacity.pages, PAGE_SIZE, -1)

    def __getitem__(self, thing: KeyValues | Recurrence | int) -> NDArray[np.float32]:
        """[page or state, its floats for that thing]"""
        return self._places[thing]

    def routed(self, routing: Routing) -> NDArray[np.float32]:
        """[page, position, choice]"""
        routings = self.layout.routings
        start = sum(each.chosen for each in routings[: routings.index(routing)])
        return self._routed[:, :, start : start + routing.chosen]

    def experts(self, pages: Sequence[int], positions: range) -> torch.Tensor:
        found = self._routed[
            [pages[at // PAGE_SIZE] for at in positions], [at % PAGE_SIZE for at in positions]
        ]
        return torch.from_numpy(found).long()

    def copy(self, pages: Sequence[PageCopy], window_pages: Sequence[PageCopy] = ()) -> None:
        for units, copies in (self.units["pages"], pages), (self.units["window_pages"], window_pages):
            for source, target, _ in copies:
                units[target] = units[source]

    def give_back(self, part: str, numbers: range) -> None:
        size = self.units[part].strides[0]
        release(self._blocks[part], numbers.start * size, numbers.stop * size)
