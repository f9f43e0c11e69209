import random

import pytest

from logitline_worker.scheduling.pages import PagePool
from tests.worker.scheduling.simulation import Simulation

PROMPT = [place % 7 for place in range(200)]
KINDS = {
    "pages": {},
    "windows": {"window_pages": 24, "window": 40},
    "states": {"states": 24},
    "both": {"window_pages": 24, "window": 40, "states": 24},
}


def search(simulation, steps, between=lambda: None):
    """Five beams with random parents. The simulation checks all that each one reads."""
    rng, beams, expected = random.Random(0), [simulation.add(PROMPT)], [PROMPT]
    for _ in range(steps):
        simulation.finish()
        for beam in beams:
            beam.ids.pop()  # the token that the simulation has drawn
        assert [beam.ids for beam in beams] == expected
        between()
        # Most go on alone, so that lines of descent stay apart for more than a page.
        parents = [
            at if at < len(beams) and rng.random() < 0.97 else rng.randrange(len(beams)) for at in range(5)
        ]
        choices = [(parent, rng.randrange(1000)) for parent in parents]
        expected = [[*expected[parent], token] for parent, token in choices]
        beams = simulation.fork(beams, choices)
    simulation.finish()


@pytest.mark.parametrize("kind", KINDS)
def test_a_fork_computes_one_position_and_looks_up_only_its_last_page(kind, monkeypatch):
    lookups, closest = [], PagePool._closest
    monkeypatch.setattr(PagePool, "_closest", lambda *given: lookups.append(1) or closest(*given))
    simulation = Simulation(**KINDS[kind])
    search(simulation, 70)
    assert simulation.computed <= len(PROMPT) + 70 * 5
    assert len(lookups) <= 20 + 70 * 5 * 3  # to claim, to publish, and to see whether its window has room


@pytest.mark.parametrize("kind", KINDS)
def test_a_fork_whose_pages_have_been_evicted_computes_them_again(kind):
    simulation, rng = Simulation(pages=12, **KINDS[kind]), random.Random(1)

    def disturb():
        if (luck := rng.random()) < 0.1:
            simulation.flush()
        elif luck < 0.4:
            simulation.add([rng.randrange(1000) for _ in range(rng.randrange(100, 300))], new=40)
            simulation.step()

    search(simulation, 30, disturb)
    assert simulation.computed > 3 * len(PROMPT)
