import math

import pytest

from logitline.core.labels import softmax, without_extensions


def test_a_label_loses_only_what_its_nearest_extensions_take():
    labels = [(1,), (1, 2), (1, 2, 3), (1, 4, 5), (6, 7)]
    logprobs = without_extensions(labels, [math.log(p) for p in (0.6, 0.3, 0.1, 0.2, 0.4)])
    assert [math.exp(value) for value in logprobs] == pytest.approx([0.1, 0.2, 0.1, 0.2, 0.4])


def test_a_label_that_is_always_extended_has_no_probability():
    assert softmax(without_extensions([(1,), (1, 2)], [-900.0, -900.0])) == [0.0, 1.0]
