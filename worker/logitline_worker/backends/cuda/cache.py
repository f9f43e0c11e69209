"""Where the GPU keeps keys, values, stashed values, routings and recurrences."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from logitline_worker.backends.cuda.passes import CudaLayout
from logitline_worker.backends.interface import Capacity, PageCopy
from logitline_worker.backends.passes import Layout
from logitline_worker.graph.state import PAGE_SIZE, KeyValues, Recurrence, Routing, pages_for


class CudaCache:
    def __init__(self, layout: Layout, capacity: Capacity, dtype: torch.dtype, place: torch.device) -> None:
        assert isinstance(layout, CudaLayout)
        self.layout, empty = layout, partial(torch.empty, device=place)
        # Layers of one shape are one array, so that a page of them all is copied at once.
        alike: dict[tuple[bool, int, int], list[KeyValues]] = {}
        for state in *layout.paged, *layout.windowed:
            alike.setdefault((state in layout.windowed, state.heads, state.head_size), []).append(state)
        shapes = [
            (len(states), 2, capacity.window_pages if windowed else capacity.pages, heads, PAGE_SIZE, size)
            for (windowed, heads, size), states in alike.items()
        ]
        sizes = [math.prod(shape) for shape in shapes]
        self.kv = empty(sum(sizes), dtype=dtype)
        self.places: dict[KeyValues | Recurrence, Tensor] = {
            state: empty(capacity.states, state.size, dtype=torch.float32) for state in layout.recurrences
        }
        self.stashes = [
            empty(capacity.pages, PAGE_SIZE, width, dtype=kept_as)
            for width, kept_as in zip(layout.stashed, layout.stashed_types, strict=True)
        ]
        choices = sum(routing.chosen for routing in layout.routings)
        self._routed = empty(capacity.pages, PAGE_SIZE, choices, dtype=torch.int32)

        # All as [page, position, ...].
        self._paged, self._windowed = [*self.stashes, *[self._routed] * bool(choices)], list[Tensor]()
        for states, shape, part in zip(alike.values(), shapes, self.kv.split_with_sizes(sizes), strict=True):
            layers = part.view(shape)
            self.places |= zip(states, layers, strict=True)
            arrays = self._windowed if states[0] in layout.windowed else self._paged
            arrays.append(layers.movedim((2, 4), (0, 1)))

    def __getitem__(self, state: KeyValues | Recurrence) -> Tensor:
        """[keys or values, page, head, position, dimension], or [state, its numbers]"""
        return self.places[state]

    def routed(self, routing: Routing) -> Tensor:
        """[slot, choice]"""
        routings = self.layout.routings
        start = sum(each.chosen for each in routings[: routings.index(routing)])
        return self._routed.flatten(0, 1)[:, start : start + routing.chosen]

    def experts(self, pages: Sequence[int], positions: range) -> Tensor:
        first, skipped = divmod(positions.start, PAGE_SIZE)
        own = [self._routed[page] for page in pages[first : pages_for(positions.stop)]]
        found = torch.cat(own) if own else self._routed[0]
        return found[skipped : skipped + len(positions)].cpu().long()

    def copy(self, pages: Sequence[PageCopy], window_pages: Sequence[PageCopy] = ()) -> None:
        for arrays, copies in (self._paged, pages), (self._windowed, window_pages):
            for source, target, positions in copies:
                for array in arrays:
                    array[target, :positions] = array[source, :positions]

    def give_back(self, part: str, numbers: range) -> None:
        """The cache keeps its memory, because captured graphs hold its addresses."""

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (*self.places.values(), *self.stashes, self._routed))


def unit_bytes(layout: Layout, dtype: torch.dtype) -> Capacity:
    units = Capacity(1, 0, 0), Capacity(0, 1, 0), Capacity(0, 0, 1)
    return Capacity(*(CudaCache(layout, unit, dtype, torch.device("meta")).nbytes for unit in units))
