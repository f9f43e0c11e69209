import math
import subprocess
import sys

import pytest
from msgspec.structs import replace

from logitline_protocol.fake import FakeModel
from logitline_protocol.lines import Beam, Begin, Logprob, Params, Token

MODEL = FakeModel()
PROMPT = [504, 3575, 282]


def scores_of(lines):
    return [line.scores for line in lines if hasattr(line, "scores")]


def test_a_generated_token_has_the_same_logprobs_when_rescored():
    params = Params(seed=3, logprobs=4, ids=(7,))
    output = MODEL.generate(PROMPT, 9, params)
    rescoring = Begin(0, 0, PROMPT + output, Params(prompt_logprobs=4, prompt_start=3, ids=(7,)))
    generated = scores_of(MODEL.lines(Begin(0, 9, PROMPT, params)))
    assert generated == scores_of(MODEL.lines(rescoring))
    assert generated[0] == MODEL.scores(PROMPT, output[0], 4, [7])


@pytest.mark.parametrize("temperature", [0.3, 1.0, 1.7])
def test_a_distribution_is_sorted_ranked_and_sums_to_one(temperature):
    scores = FakeModel(vocab=600).scores(PROMPT, 17, 1000, [5], temperature)
    assert sorted(scores.top_ids) == list(range(600))
    assert scores.top_logprobs == sorted(set(scores.top_logprobs), reverse=True)
    assert sum(map(math.exp, scores.top_logprobs)) == pytest.approx(1, abs=1e-5)
    assert (scores.top_ids[scores.rank - 1], scores.top_logprobs[scores.rank - 1]) == (17, scores.logprob)
    assert scores.named_logprobs == [scores.top_logprobs[scores.top_ids.index(5)]]


def test_greedy_takes_the_best_token():
    lines = MODEL.lines(Begin(0, 9, PROMPT, Params(temperature=0, logprobs=0)))
    assert [scores.rank for scores in scores_of(lines)] == [1] * 9


def test_every_sampling_input_changes_the_draw():
    changes = [{}, {"seed": 1}, {"choice": 1}, {"top_p": 0.9}, {"frequency_penalty": 1}, {"processor": "p"}]
    outputs = [MODEL.generate(PROMPT, 20, Params(**change)) for change in changes]
    outputs.append(FakeModel("other").generate(PROMPT, 20))
    outputs.append([*outputs[0][:1], *MODEL.generate(PROMPT + outputs[0][:1], 19)])
    assert len(set(map(tuple, outputs))) == len(outputs)


def test_a_reply_resumes_after_any_token():
    params = Params(seed=5, allowed=(1, 2, 3), stop_ids=(2,), min_tokens=4)
    output = MODEL.generate(PROMPT, 50, params)
    assert output.index(2) == len(output) - 1 >= 4
    for done in range(len(output) + 1):
        assert MODEL.generate(PROMPT + output[:done], 50, replace(params, resume=done)) == output[done:]


def test_processed_logprobs_leave_masked_tokens_out():
    params = Params(allowed=(1, 2), logprobs=5, ids=(3,), mode="processed")
    [scores] = scores_of(MODEL.lines(Begin(0, 1, PROMPT, params)))
    assert sorted(scores.top_ids) == [1, 2]
    assert sum(map(math.exp, scores.top_logprobs)) == pytest.approx(1)
    assert scores.named_logprobs == [-math.inf]


def test_a_row_with_every_token_masked_is_an_error():
    [error] = MODEL.lines(Begin(0, 3, PROMPT, Params(allowed=(2,), stop_ids=(2,), min_tokens=2)))
    assert error.code == "numeric"


def test_beams_come_best_first_with_the_sum_of_their_logprobs():
    lines = MODEL.lines(Begin(0, 4, PROMPT, Params(beams=3, logprobs=0)))
    beams = [line for line in lines if isinstance(line, Beam)]
    values = [line.scores.logprob for line in lines if isinstance(line, Logprob)]
    ids = [line.id for line in lines if isinstance(line, Token)]
    assert [beam.cumulative for beam in beams] == pytest.approx(
        [sum(values[at : at + 4]) for at in (0, 4, 8)]
    )
    assert beams[0].score > beams[1].score > beams[2].score
    assert values[-1] == MODEL.scores(PROMPT + ids[8:11], ids[11]).logprob


def test_the_fake_engine_loads_no_numerical_library():
    code = "import sys, logitline_protocol.fake.cli; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "numba", "numpy"} & set(modules)
