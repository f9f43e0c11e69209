from types import SimpleNamespace

import numpy as np
import pytest

from logitline import CustomLogitProcessor
from logitline.processors import NoRepeatNGram, ThinkingBudget


def possible(processor, prompt, output, **params):
    request = SimpleNamespace(origin_input_ids=prompt, output_ids=output)
    [row] = processor()(np.zeros((1, 6), np.float32), [params | {"__req__": request}])
    return set(np.flatnonzero(np.isfinite(row)).tolist())


@pytest.mark.parametrize(
    ("prompt", "output", "start", "forced"),
    [
        ([0], [1], None, False),
        ([0], [1, 1], None, True),
        ([0], [1, 1, 5, 1], None, False),
        ([0], [1, 1, 1], 4, False),
        ([4, 5, 4, 0], [1], 4, True),
        ([0], [1, 1, 4, 1], 4, False),
    ],
)
def test_a_thought_is_closed_at_its_budget(prompt, output, start, forced):
    params = {"thinking_budget": 2, "end_token_id": 5} | ({"start_token_id": start} if start else {})
    assert possible(ThinkingBudget, prompt, output, **params) == ({5} if forced else set(range(6)))


@pytest.mark.parametrize(
    ("params", "banned"),
    [
        ({"ngram_size": 1}, {1, 2, 3, 4}),
        ({"ngram_size": 2}, {3, 4}),
        ({"ngram_size": 3}, {3}),
        ({"ngram_size": 9}, set()),
        ({"ngram_size": 2, "window_size": 4}, {4}),
    ],
)
def test_a_token_that_would_repeat_an_ngram_is_banned(params, banned):
    assert possible(NoRepeatNGram, [1, 2, 3, 2], [4, 1, 2], **params) == set(range(6)) - banned


def test_a_missing_parameter_is_named():
    with pytest.raises(ValueError, match="`end_token_id`, an integer from 0 to 5"):
        possible(ThinkingBudget, [0], [], thinking_budget=1)


def test_a_processor_travels_as_its_name():
    assert isinstance(CustomLogitProcessor.from_str(NoRepeatNGram.to_str()), NoRepeatNGram)
    with pytest.raises(ValueError, match="Other"):
        CustomLogitProcessor.from_str("Other")
