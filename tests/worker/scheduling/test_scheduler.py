"""The scheduler and the pool without weights."""

import random

import pytest

from logitline_worker.backends.interface import Capacity
from logitline_worker.scheduling.drafts import Drafter
from logitline_worker.scheduling.memory import Memory
from logitline_worker.scheduling.plan import Budget
from logitline_worker.scheduling.scheduler import Scheduler
from logitline_worker.scheduling.sequence import Sequence
from tests.worker.scheduling.simulation import Simulation


def test_a_prefix_that_arrives_several_times_at_once_is_computed_once():
    simulation = Simulation()
    sequences = [simulation.add([*range(150), 1000 + n]) for n in range(5)]
    simulation.finish()
    assert simulation.computed == 150 + 5
    assert [sequence.cached for sequence in sequences] == [0, 150, 150, 150, 150]


def test_another_salt_or_a_flush_finds_nothing_cached():
    simulation = Simulation()
    found = []
    for salt, flush in ("", False), ("", False), ("other", False), ("", True):
        if flush:
            simulation.flush()
        sequence = simulation.add(range(70), salt=salt)
        simulation.finish()
        found.append(sequence.cached)
    assert found == [0, 70, 0, 0]


def test_a_stream_gets_a_token_in_every_short_step_of_a_long_prefill():
    simulation = Simulation(step_tokens=64)
    stream = simulation.add([7], new=500)
    simulation.step()
    simulation.add(range(1000))
    for _ in range(20):
        length, computed = len(stream.ids), simulation.computed
        simulation.step()
        assert (len(stream.ids) - length, simulation.computed - computed) == (1, 1 + 16)


def test_drafting_starts_on_a_copy_and_stops_when_its_guesses_fail():
    rng, drafter = random.Random(0), Drafter(longest=10_000)
    ids = list(range(200))
    for token in range(50, 80):
        draft = drafter.draft(ids, room=7)
        ids.append(token)
    assert draft == list(range(79, 86))
    drafted = []
    for _ in range(300):
        ids.append(rng.randrange(1000, 1010))
        drafted.append(len(drafter.draft(ids, room=7)))
    assert sum(drafted[100:]) < 20


@pytest.mark.parametrize(
    ("ids", "guess"),
    [
        ([1, 2, 3, 7, 9, 2, 3, 8, 1, 2, 3], 7),
        ([2, 3, 7, 2, 3, 8, 1, 2, 3], 8),
        ([0xD800, 2**21, 7, 0xD800, 2**21], 7),
        ([1, 2, 7, 256, 512, 0, 1, 2], 7),
    ],
)
def test_a_draft_follows_the_last_of_the_longest_matches(ids, guess):
    drafter = Drafter(longest=100)
    drafter.hit_rate = 0.5
    assert drafter.draft(ids, room=1) == [guess]


def test_long_sequences_take_turns_and_a_short_one_never_waits_for_them():
    scheduler = Scheduler(
        Memory(Capacity(200)), Budget(slots=16, step_tokens=4000, cheap_rows=0, attended=1000)
    )
    sequences = [Sequence(slot, [slot] * (300 if slot else 5)) for slot in range(13)]
    for sequence in sequences:
        scheduler.add(sequence)
    turns = []
    for _ in range(13):
        turns.append([])
        for work in scheduler.schedule().work:
            turns[-1].append(work.sequence.slot)
            work.sequence.ids.append(1)
            scheduler.complete(work)
    assert all(len(turn) == 5 and 0 in turn for turn in turns[1:])
    assert [len(sequence.ids) for sequence in sequences] == [5 + 13] + [300 + 5] * 12
