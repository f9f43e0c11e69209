"""The scheduler and the pool without weights: a page here holds the prefixes that were computed into it."""

import random

import pytest

from logitline_worker.scheduling.drafts import Drafter
from logitline_worker.scheduling.pages import PAGE_SIZE, PagePool
from logitline_worker.scheduling.scheduler import Budget, Scheduler
from logitline_worker.scheduling.sequence import Sequence


class Simulation:
    def __init__(self, pages=64, slots=8, step_tokens=64):
        self.scheduler = Scheduler(PagePool(pages), Budget(slots, step_tokens, cheap_rows=0))
        self.memory, self.left, self.computed = {}, {}, 0

    def add(self, ids, new=1, salt=""):
        sequence = Sequence(0, list(ids), salt)
        self.left[sequence] = new
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        plan = self.scheduler.schedule()
        for source, target, positions in plan.copies:
            self.memory |= {(target, offset): self.memory[source, offset] for offset in range(positions)}
        for work in plan.work:
            for position in range(work.sequence.computed, work.end):
                self.memory[self._place(work.sequence, position)] = self._content(work.sequence, position)
                self.computed += 1
        for work in plan.work:
            sequence = work.sequence
            for position in range(work.end):
                assert self.memory[self._place(sequence, position)] == self._content(sequence, position)
            if work.samples:
                sequence.ids.append(sum(sequence.ids) % 3)
                self.left[sequence] -= 1
            self.scheduler.complete(work)
            if not self.left[sequence]:
                self.scheduler.remove(sequence)
        return plan

    def finish(self):
        while self.scheduler.running or self.scheduler.waiting:
            assert self.step().work
        assert self.scheduler.pool.available == self.scheduler.pool.total

    def _place(self, sequence, position):
        return sequence.pages[position // PAGE_SIZE].number, position % PAGE_SIZE

    def _content(self, sequence, position):
        return sequence.salt, sequence.ids[: position + 1]


@pytest.mark.parametrize("seed", range(40))
def test_every_sequence_reads_only_its_own_prefix_and_all_pages_come_back(seed):
    rng = random.Random(seed)
    simulation = Simulation(rng.choice([5, 9, 40]), rng.choice([2, 16]), rng.choice([3, 50]))
    stem, sequences = rng.choices(range(3), k=100), []
    for _ in range(40):
        prompt = stem[: rng.randint(1, 100)] + rng.choices(range(3), k=rng.choice([0, 2]))
        sequences.append(simulation.add(prompt, rng.randint(1, 50), rng.choice(["", "", "salt"])))
        for _ in range(rng.randrange(6)):
            simulation.step()
        if rng.random() < 0.2:
            simulation.scheduler.remove(rng.choice(sequences))
        if rng.random() < 0.1:
            simulation.scheduler.pool.flush()
    simulation.finish()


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
            simulation.scheduler.pool.flush()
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


def test_long_sequences_take_turns_and_a_short_one_never_waits_for_them():
    scheduler = Scheduler(PagePool(200), Budget(slots=16, step_tokens=4000, cheap_rows=0, attended=1000))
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
