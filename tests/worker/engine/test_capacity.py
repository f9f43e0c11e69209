import random

import pytest

from logitline_worker.backends.interface import Capacity
from logitline_worker.engine.capacity import capacity_for_bytes, capacity_for_tokens, stretch
from logitline_worker.scheduling.plan import Budget
from logitline_worker.scheduling.windows import most_window_pages

BUDGET = Budget(slots=64, step_tokens=264, cheap_rows=8)
MIB = 1 << 20


def test_states_get_half_of_the_default_room_or_as_much_as_the_tokens_asked_for():
    sizes = Capacity(MIB, 0, 20 * MIB)
    assert capacity_for_bytes(4096 * MIB, sizes, 0, BUDGET, 262144) == (2056, 0, 102)
    assert capacity_for_tokens(32768, sizes, 0, BUDGET) == (1024, 0, 51)
    assert capacity_for_tokens(64, sizes, 0, BUDGET) == (2, 0, 3)


def test_a_mostly_sliding_model_gets_a_longer_context_from_the_same_room():
    assert capacity_for_bytes(4096 * MIB, Capacity(8 * MIB), 0, BUDGET, 32768) == (512, 0, 0)
    assert capacity_for_bytes(4096 * MIB, Capacity(MIB, 7 * MIB), 4096, BUDGET, 32768) == (1030, 438, 0)


@pytest.mark.parametrize("states", [0, 20 * MIB])
def test_the_parts_stay_within_the_room_and_hold_a_lone_sequence(states):
    rng = random.Random(0)
    for _ in range(500):
        room, window = rng.randint(200, 4096) * MIB, rng.choice([5, 512, 4096, 2**18])
        sizes = Capacity(rng.randint(MIB // 10, 4 * MIB), rng.randint(MIB // 10, 8 * MIB), states)
        budget, context = Budget(rng.choice([1, 64]), 264, 8), rng.choice([512, 2**15, 2**18])
        capacity = capacity_for_bytes(room, sizes, window, budget, context)
        assert sum(count * size for count, size in zip(capacity, sizes, strict=True)) <= room
        assert capacity.pages >= (room - capacity.states * states) // (sizes.pages + sizes.window_pages)
        assert stretch(capacity, 1, window, budget) == capacity
        pages, window_pages, _ = stretch(capacity, context, window, budget)
        assert pages * 32 >= context and window_pages >= min(pages, most_window_pages(window, budget.reach))
