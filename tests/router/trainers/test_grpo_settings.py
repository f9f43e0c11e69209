import itertools

import pytest

from logitline.trainers.grpo_settings import rollout_seed, sampling_params

LIMIT = {"max_new_tokens": 9}


def test_settings_get_the_servers_names_and_leave_it_no_default():
    given = {"temperature": 0.7, "top_k": None, "eos_token_id": 2, "stop_strings": "\n\n", "pad_token_id": 0}
    assert sampling_params(LIMIT | given) == {
        "max_new_tokens": 9,
        "temperature": 0.7,
        "top_k": 0,
        "top_p": 1.0,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "ignore_eos": True,
        "stop_token_ids": [2],
        "stop": ["\n\n"],
    }


def test_greedy_rollouts_keep_the_temperature_of_their_logprobs():
    params = sampling_params(LIMIT | {"do_sample": False, "temperature": 0.7, "top_k": 50})
    assert (params["top_k"], params["temperature"]) == (1, 0.7)


@pytest.mark.parametrize(
    ("given", "named"),
    [(LIMIT | {"typical_p": 0.5, "num_beams": 2}, "num_beams, typical_p"), ({}, "max_completion_length")],
)
def test_what_cannot_be_honoured_is_named(given, named):
    with pytest.raises(ValueError, match=named):
        sampling_params(given)


def test_neighbouring_runs_steps_and_rows_share_no_seed():
    places = list(itertools.product(range(12), ["train", "eval"], range(12), range(12)))
    assert len({rollout_seed(*place) for place in places}) == len(places)
