import re
from pathlib import Path

import pytest

from logitline.fleet.phases import CONNECTION, JOB, UPDATE, IllegalTransition, JobPhase, Life


def test_a_transition_that_is_not_in_the_table_is_caught():
    life = Life(JOB)
    with pytest.raises(IllegalTransition, match=r"PARKED cannot follow .*WAITING"):
        life.enter(JobPhase.PARKED)
    life.enter(JobPhase.ENDED)
    with pytest.raises(IllegalTransition):
        life.enter(JobPhase.STARTED)
    assert life.phase is JobPhase.ENDED


def test_the_manual_has_the_same_tables():
    text = (Path(__file__).parents[3] / "docs/fleet.md").read_text()
    rows = re.findall(r"\| `([A-Z]+)` \|[^|]+\| (`.*`) \|$", text, re.MULTILINE)
    assert {phase: set(re.findall(r"\w+", following)) for phase, following in rows} == {
        phase.name: {each.name for each in following}
        for phase, following in (JOB | CONNECTION | UPDATE).items()
    }
