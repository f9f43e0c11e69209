"""How large each part of the cache is. A sequence as long as the pages always fits by itself."""

from logitline_worker.backends.interface import Capacity
from logitline_worker.graph.state import pages_for
from logitline_worker.scheduling.plan import Budget
from logitline_worker.scheduling.windows import most_window_pages

_LEAST_STATES = 3  # one to read, one to write, and a snapshot


def capacity_for_tokens(tokens: int, sizes: Capacity, window: int, budget: Budget) -> Capacity:
    """Pages for so many positions, and states in as many bytes again. `sizes` are the bytes of each."""
    pages = pages_for(tokens)
    window_pages = _window_pages(pages, window, budget)
    return Capacity(
        pages, window_pages, _states(pages * sizes.pages + window_pages * sizes.window_pages, sizes)
    )


def capacity_for_bytes(room: int, sizes: Capacity, window: int, budget: Budget, context: int) -> Capacity:
    """States get half of the room. Window pages give up to half of theirs for the pages of `context`."""
    states = _states(room // 2, sizes)
    room = max(room - states * sizes.states, 0)
    window_pages = 0
    if window:
        usual = _window_pages(room // (sizes.pages + sizes.window_pages), window, budget)
        beside_context = (room - pages_for(context) * sizes.pages) // sizes.window_pages
        window_pages = min(usual, max(beside_context, usual // 2, most_window_pages(window, budget.reach)))
    pages = (room - window_pages * sizes.window_pages) // sizes.pages
    if window and window_pages < most_window_pages(window, budget.reach):
        pages = window_pages
    return Capacity(pages, window_pages, states)


def stretch(capacity: Capacity, context: int, window: int, budget: Budget) -> Capacity:
    """With room for one sequence of `context` positions, whatever that takes."""
    pages = max(capacity.pages, pages_for(context))
    alone = min(pages, most_window_pages(window, budget.reach)) if window else 0
    return Capacity(pages, max(capacity.window_pages, alone), capacity.states)


def _window_pages(pages: int, window: int, budget: Budget) -> int:
    """Enough for every slot, and with few slots still some for the prefix cache."""
    return (
        min(pages, max(budget.slots * most_window_pages(window, budget.reach), pages // 4)) if window else 0
    )


def _states(room: int, sizes: Capacity) -> int:
    return max(room // sizes.states, _LEAST_STATES) if sizes.states else 0
