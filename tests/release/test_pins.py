import pytest

from tests.release.pins import RECORDING, Pins, differences
from tests.release.replies import lasting

RELEASED = {"a": [0.0, {"b": None}], "c": 1}


def test_an_object_may_gain_keys():
    assert not list(differences(RELEASED, {"new": 1, "c": 1, "a": [0.0, {"b": None, "new": 2}]}))


@pytest.mark.parametrize(
    "change",
    [{"a": [0.0, {}]}, {"a": [-0.0, {"b": None}]}, {"a": [0.0, {"b": None}, 1]}, {"c": 1.0}, {"c": True}],
)
def test_any_other_change_is_a_difference(change):
    assert list(differences(RELEASED, RELEASED | change))


def test_a_row_of_alternatives_may_not_gain_a_token():
    rows = [lasting({"top_logprobs": [row]}) for row in ({"a": -1.0}, {"a": -1.0, "b": -2.0})]
    assert list(differences(*rows))


@pytest.mark.skipif(RECORDING, reason="it would be recorded")
def test_a_pin_that_was_never_recorded_fails():
    with pytest.raises(AssertionError, match="no release has recorded"):
        Pins("bits").hold("another model", 1)
