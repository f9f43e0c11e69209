import random

import pytest

from logitline_worker.backends.interface import Capacity
from logitline_worker.scheduling.memory import Memory
from logitline_worker.scheduling.plan import Budget
from logitline_worker.scheduling.scheduler import Scheduler
from logitline_worker.scheduling.sequence import Sequence
from logitline_worker.scheduling.windows import most_window_pages
from tests.worker.scheduling.simulation import Simulation

PREFIX = list(range(1000, 1250))  # which ends within a page


def cached_in_turn(simulation, prompts, new=1):
    found = []
    for prompt in prompts:
        sequence = simulation.add(prompt, new)
        simulation.finish()
        found.append(sequence.cached)
    return found


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("parts", ["pages", "windows", "states", "windows and states"])
def test_every_sequence_reads_only_its_own_prefix_and_all_memory_comes_back(parts, seed):
    rng = random.Random(f"{parts} {seed}")
    budget = {
        "slots": rng.choice([2, 16]),
        "step_tokens": rng.choice([3, 50]),
        "cheap_rows": rng.choice([0, 8]),
    }
    pages, window = rng.choice([5, 9, 40]), rng.choice([1, 5, 32, 33, 70]) * ("windows" in parts)
    alone = min(pages, most_window_pages(window, budget["step_tokens"] + budget["cheap_rows"]))
    simulation = Simulation(
        pages,
        window and rng.choice([alone, alone + 3, 40]),
        rng.choice([3, 6, 40]) * ("states" in parts),
        window=window,
        mishaps=rng.choice([0, 0.02]),
        attended=rng.choice([150, 2**31]),
        **budget,
    )
    stem, sequences = rng.choices(range(3), k=100), []
    for _ in range(30):
        known = rng.choice(sequences).ids if sequences and rng.random() < 0.4 else stem
        prompt = known[: rng.choice([rng.randint(1, 120), 64, 120])] + rng.choices(
            range(3), k=rng.choice([0, 2])
        )
        new = rng.choice([0, 1, rng.randint(2, 160 - len(prompt))])
        sequences.append(simulation.add(prompt, new, rng.choice(["", "", "", "salt"])))
        for _ in range(rng.randrange(9)):
            simulation.step()
        if rng.random() < 0.2:
            simulation.scheduler.remove(rng.choice(sequences))
        if rng.random() < 0.05:
            simulation.flush()
    simulation.finish()
    simulation.flush()
    for part in simulation.memory.parts.values():
        assert sorted(part.free) == list(range(part.total))


def test_a_match_without_a_snapshot_is_replayed_once_and_is_not_counted_as_cached():
    simulation = Simulation(states=9, step_tokens=300)
    prompts = [[*PREFIX, *[own] * 24] for own in range(30)]
    assert cached_in_turn(simulation, prompts) == [0, 0] + [250] * 28
    assert simulation.computed == 2 * 250 + 30 * 24
    assert simulation.state_copies == 29  # one for each that went on from the fork


@pytest.mark.parametrize("step_tokens", [7, 62, 249, 300])
def test_requests_that_arrive_together_fork_without_a_replay(step_tokens):
    simulation = Simulation(pages=200, states=9, step_tokens=step_tokens)
    sequences = [simulation.add([*PREFIX, *[own] * 24]) for own in range(4)]
    simulation.finish()
    assert [sequence.cached for sequence in sequences] == [0, 250, 250, 250]
    assert simulation.computed == 250 + 4 * 24


def test_choices_go_on_from_the_end_of_their_prompt_and_the_next_turn_from_the_end_of_a_reply():
    simulation = Simulation(states=20)
    choices = [simulation.add(PREFIX, new=10) for _ in range(4)]
    simulation.finish()
    assert [sequence.cached for sequence in choices] == [0, 250, 250, 250]
    assert cached_in_turn(simulation, [[*choices[0].ids, 7, 8]]) == [259]


def test_a_long_prompt_leaves_snapshots_on_its_way():
    simulation = Simulation(states=16)
    assert cached_in_turn(simulation, [range(1000), [*range(700), 1]]) == [0, 640]


@pytest.mark.parametrize("new", [0, 1])
def test_cached_positions_give_logits_without_a_replay(new):
    simulation = Simulation(window_pages=9, states=3, window=5)
    assert cached_in_turn(simulation, [PREFIX, PREFIX[:100]], new) == [0, 100]
    assert simulation.computed == 249 + new


def test_drafts_save_steps_although_accepted_ones_are_replayed():
    plain, drafting = Simulation(states=3), Simulation(states=3, cheap_rows=8)
    for simulation in plain, drafting:
        cached_in_turn(simulation, [[0]], new=300)
    assert drafting.steps < 0.5 * plain.steps


def test_a_long_sequence_holds_only_the_pages_of_its_window():
    simulation = Simulation(window_pages=64, window=40, step_tokens=32)
    simulation.add(range(1500), new=500)
    pool, shelf, held = simulation.memory.pool, simulation.memory.windows.shelf, []
    while simulation.step().work:
        held.append((pool.total - pool.available, shelf.total - shelf.available))
    assert [max(counts) for counts in zip(*held, strict=True)] == [63, 3]


@pytest.mark.parametrize(("window_pages", "cached"), [(64, 100), (6, 0)])
def test_idle_window_pages_serve_a_match_until_they_are_evicted(window_pages, cached):
    simulation = Simulation(window_pages=window_pages, window=40)
    prompts = [range(500), [*range(500), 1], [*range(100), 1], [*range(100), 2]]
    assert cached_in_turn(simulation, prompts) == [0, 500, cached, 100]


def test_sequences_that_share_their_window_run_together():
    budget = Budget(slots=8, step_tokens=256, cheap_rows=0)
    scheduler = Scheduler(Memory(Capacity(128, 128), window=4096, reach=budget.reach), budget)
    for slot in range(8):
        scheduler.add(Sequence(slot, [*range(3000), slot]))
    for _ in range(16):
        for work in scheduler.schedule().work:
            work.sequence.ids += [1] * work.samples
            scheduler.complete(work)
    assert len(scheduler.running) == 8
