import re
from pathlib import Path

import pytest

from logitline.fleet.rules.phases import CONNECTION, ERRAND, UPDATE, ErrandPhase, IllegalTransition, Life


def test_a_transition_that_is_not_in_the_table_is_caught():
    life = Life(ERRAND)
    with pytest.raises(IllegalTransition, match=r"PARKED cannot follow .*WAITING"):
        life.enter(ErrandPhase.PARKED)
    life.enter(ErrandPhase.ENDED)
    with pytest.raises(IllegalTransition):
        life.enter(ErrandPhase.STARTED)
    assert life.phase is ErrandPhase.ENDED


def test_the_manual_has_the_same_tables():
    text = (Path(__file__).parents[4] / "docs/fleet.md").read_text()
    rows = re.findall(r"\| `([A-Z]+)` \|[^|]+\| (`.*`) \|$", text, re.MULTILINE)
    assert {phase: set(re.findall(r"\w+", following)) for phase, following in rows} == {
        phase.name: {each.name for each in following}
        for phase, following in (ERRAND | CONNECTION | UPDATE).items()
    }
