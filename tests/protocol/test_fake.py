import json
import math
import subprocess
import sys

import pytest
from msgspec.structs import replace

from logitline_protocol.codec import decode_reply, encode
from logitline_protocol.fake import FakeModel
from logitline_protocol.lines import Beam, Begin, Done, Error, Logprob, Params, Token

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


def tokens_of(lines):
    return [line.id for line in lines if isinstance(line, Token)]


def test_a_banned_id_is_masked_only_after_the_output_that_precedes_it():
    greedy = Params(temperature=0)
    first, second, third = MODEL.generate(PROMPT, 3, greedy)
    idle = ((PROMPT[-1], first), (second, first, third))
    assert MODEL.generate(PROMPT, 3, replace(greedy, banned=idle)) == [first, second, third]
    assert MODEL.generate(PROMPT, 1, replace(greedy, banned=((first,),))) != [first]
    params = replace(greedy, banned=((first, second, third),), logprobs=0, mode="processed", ids=(third,))
    lines = MODEL.lines(Begin(0, 3, PROMPT, params))
    assert tokens_of(lines)[:2] == [first, second] and tokens_of(lines)[2] != third
    assert scores_of(lines)[2].named_logprobs == [-math.inf]
    assert MODEL.lines(Begin(0, 3, [*PROMPT, first, second], replace(params, resume=2)))[:-1] == lines[4:-1]


def test_a_scripted_token_has_the_usual_logprobs_and_yields_to_a_mask():
    lines = MODEL.lines(Begin(0, 3, PROMPT, Params(logprobs=2, temperature=0)), [7, 8])
    assert tokens_of(lines) == [7, 8, *MODEL.generate([*PROMPT, 7, 8], 1, Params(temperature=0))]
    assert scores_of(lines)[1] == MODEL.scores([*PROMPT, 7], 8, 2)
    [scores] = scores_of(MODEL.lines(Begin(0, 1, PROMPT, Params(logprobs=9, mode="processed", top_k=3)), [7]))
    assert scores.top_ids[2:] == [7] and sum(map(math.exp, scores.top_logprobs)) == pytest.approx(1)
    for rule in ({"banned": ((7,),)}, {"allowed": (5, 6)}, {"stop_ids": (7,), "min_tokens": 1}):
        assert tokens_of(MODEL.lines(Begin(0, 1, PROMPT, Params(**rule)), [7])) != [7]


def test_a_script_is_read_for_each_sequence(tmp_path):
    script = tmp_path / "script.json"
    command = [sys.executable, "-m", "logitline_protocol.fake", "--script", str(script)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as engine:
        print("HELLO 1", file=engine.stdin, flush=True)
        engine.stdout.readline()
        slots = iter(range(99))

        def answer(ids, **params):
            begin = Begin(next(slots), 4, ids, Params(stop_ids=(2,), **params))
            print(encode(begin), file=engine.stdin, flush=True)
            lines = [decode_reply(engine.stdout.readline())]
            while not isinstance(lines[-1], Done | Error):
                lines.append(decode_reply(engine.stdout.readline()))
            return lines

        assert tokens_of(answer(PROMPT)) == MODEL.generate(PROMPT, 4)
        entries = [([], [5, 2]), ([3575, 282], [7, 8, 2]), ([504, 282], [9]), ([75, 282], [9]), ([7], [9])]
        script.write_text(json.dumps([{"after": after, "reply": reply} for after, reply in entries]))
        assert tokens_of(answer(PROMPT)) == [7, 8, 2]
        assert tokens_of(answer([*PROMPT, 7], resume=1)) == [8, 2]
        assert tokens_of(answer([1])) == [5, 2]
        for faulty in ("[", '[{"after": [], "reply": [49152]}]'):
            script.write_text(faulty)
            assert "script.json" in answer(PROMPT)[-1].text
