import random
import tracemalloc

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from logitline_protocol.lines import Begin, Params
from logitline_worker.jobs.beam_stops import NOT_BEGUN, BeamStops
from tests.support.tiny_model import VOCABULARY
from tests.support.worker import ask, make_worker, request, run

PROMPT = list(range(10, 60))


@pytest.fixture(scope="module")
def reference(tiny):
    return AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)


def likely_ids(worker):
    """Ids that a search meets early, so that stopping at them matters."""
    beams = ask(worker, PROMPT, 4, beams=4).beams
    return tuple({beams[0][-1].tokens[1], beams[1][-1].tokens[3], beams[3][-1].tokens[2]})


@pytest.mark.parametrize("width", [2, 5])
@pytest.mark.parametrize(
    ("length_penalty", "min_tokens"), [(1.0, 0), (0.0, 0), (2.0, 0), (-0.5, 3), (0.8, 2)]
)
def test_beams_match_transformers(worker, reference, width, length_penalty, min_tokens):
    stops = likely_ids(worker)
    settings = {"length_penalty": length_penalty, "min_tokens": min_tokens, "stop_ids": stops}
    beams = ask(worker, PROMPT, 10, beams=width, **settings).beams
    expected = reference.generate(
        torch.tensor([PROMPT]),
        max_new_tokens=10,
        min_new_tokens=min_tokens,
        num_beams=width,
        num_return_sequences=width,
        length_penalty=length_penalty,
        eos_token_id=list(stops),
        do_sample=False,
        return_dict_in_generate=True,
        output_scores=True,
    )
    lengths = (expected.beam_indices >= 0).sum(1)
    tokens = [row[len(PROMPT) :][:n].tolist() for row, n in zip(expected.sequences, lengths, strict=True)]
    assert [beam.tokens for *_, beam in beams] == tokens
    assert [score for score, *_ in beams] == pytest.approx(expected.sequences_scores.tolist(), abs=1e-4)
    assert [reason for _, _, reason, _ in beams] == [
        "stop" if ids[-1] in stops else "length" for ids in tokens
    ]


def test_each_beam_has_the_logprobs_of_its_rescoring(worker):
    beams = ask(worker, PROMPT, 40, beams=4, logprobs=3, ids=(8,)).beams
    assert len(beams) == 4
    for _, cumulative, _, beam in beams:
        worker.flush()
        scored = ask(worker, PROMPT + beam.tokens, 0, prompt_logprobs=3, ids=(8,), prompt_start=len(PROMPT))
        assert scored.prompt_scores == beam.scores
        assert cumulative == np.cumsum([scores.logprob for scores in beam.scores], dtype=np.float32)[-1]


def test_the_live_beams_lead_to_the_results_and_have_the_logprobs_of_their_rescoring(worker):
    settings = {"beams": 3, "logprobs": 2, "stop_ids": likely_ids(worker)}
    reply = ask(worker, PROMPT, 20, live=1, **settings)
    assert reply.beams == ask(worker, PROMPT, 20, **settings).beams
    scores, steps = iter(reply.scores), [[([], [], 0.0)]]
    for step in reply.live:
        before = steps[-1]
        steps.append(
            [
                ([*before[parent][0], token], [*before[parent][1], next(scores)], total)
                for parent, token, total in zip(*step, strict=True)
            ]
        )
    for *_, beam in reply.beams:
        assert beam.tokens[:-1] in [tokens for tokens, _, _ in steps[len(beam.tokens) - 1]]
    for tokens, own, total in steps[-1]:
        scored = ask(worker, PROMPT + tokens, 0, prompt_logprobs=2, prompt_start=len(PROMPT))
        assert scored.prompt_scores == own
        assert total == np.cumsum([each.logprob for each in own], dtype=np.float32)[-1]


def test_a_stop_string_finishes_a_beam_at_the_token_that_completes_it(worker, tiny):
    decode = Tokenizer.from_file(str(tiny / "tokenizer.json")).decode
    unstopped = [beam.tokens for *_, beam in ask(worker, PROMPT, 12, beams=3).beams]
    pairs = (decode(tokens[start : start + 2]) for tokens in unstopped for start in range(10))
    stop = next(text for text in pairs if text.isascii() and len(text) > 1)
    beams = ask(worker, PROMPT, 12, beams=3, beam_stops=(stop,), length_penalty=0).beams
    assert "stop" in [reason for _, _, reason, _ in beams]
    for _, _, reason, beam in beams:
        assert (stop in decode(beam.tokens), stop in decode(beam.tokens[:-1])) == (reason == "stop", False)


def test_beams_share_their_prompt_pages(worker):
    worker.begin(request(range(256), 5, beams=8))
    most = 0
    while worker.busy:
        worker.step()
        pool = worker._memory.pool
        most = max(most, pool.total - len(pool.free))
    assert most <= 256 // 32 + 8 * 4 < 8 * 256 // 32
    assert run(worker, [request(range(256), 1)])[0].end.cached == 256


@pytest.mark.parametrize("stop_ids", [(), tuple(range(1, VOCABULARY))], ids=["none stop", "all but one stop"])
def test_a_search_may_be_wider_than_the_vocabulary(worker, stop_ids):
    beams = ask(worker, [1], 2, beams=400, stop_ids=stop_ids, min_tokens=1).beams
    assert len({tuple(beam.tokens) for *_, beam in beams}) == (VOCABULARY if stop_ids else 400)


@pytest.mark.parametrize("specials", ["skip", "spell"])
def test_a_special_token_that_a_stop_string_names_finishes_a_beam(worker, specials):
    beams = ask(worker, PROMPT, 1, beams=VOCABULARY, beam_stops=("<|start|>",), beam_specials=specials).beams
    assert [beam.tokens for _, _, reason, beam in beams if reason == "stop"] == [[1]]


def test_stop_strings_are_found_across_any_tokens():
    rng = random.Random(0)
    spelled = [b"", b"a", b"b", b"ab", b"aab", b"bba"]
    for _ in range(300):
        stops = ["".join(rng.choices("ab", k=rng.randint(1, 7))) for _ in range(3)]
        finder, begun, text = BeamStops(stops, spelled, {}), NOT_BEGUN, ""
        for token in rng.choices(range(len(spelled)), k=12):
            old, text = len(text), text + spelled[token].decode()
            ends = range(old + 1, len(text) + 1)
            assert finder.completes(begun, token) == any(text[:end].endswith(tuple(stops)) for end in ends)
            begun = finder.after(begun, token)


def test_a_search_as_wide_as_the_slots_lets_others_in(tiny):
    worker = make_worker(tiny, slots=8)
    worker.begin(Begin(0, 40, [1, 2, 3], Params(beams=8)))
    lines = worker.step() + worker.step()
    worker.begin(Begin(1, 1, [4]))
    for _ in range(3):
        lines += worker.step()
    assert [line.slot for line in lines] == [1, 1]


@pytest.mark.parametrize(
    ("stops", "tokens", "skipped", "spelled"),
    [
        (["ab", "<start>x"], ["a", "<start>", "b"], 2, None),
        (["ab", "<start>x"], ["<start>", "<end>", "x"], 2, None),
        (["a<start>x"], ["a", "<start>", "x"], 2, 2),
        (["<start>", "end"], ["<end>", "a", "<start>"], 2, 0),
        (["<start>x", "art"], ["<start>", "a"], None, 0),
        (["<start>"], ["<st", "<end>", "art>"], 2, None),
        (["<start>x", "<end>b"], ["<start>", "<end>", "x"], None, None),
    ],
)
def test_only_a_stop_that_names_a_skipped_token_sees_it(stops, tokens, skipped, spelled):
    names = ["<start>", "<end>", "a", "b", "x", "<st", "art>"]
    whole = [name.encode() for name in names]
    for texts, expected in (([b"", b"", *whole[2:]], skipped), (whole, spelled)):
        finder, begun, ends = BeamStops(stops, texts, {"<start>": 0, "<end>": 1}), NOT_BEGUN, []
        for token in map(names.index, tokens):
            ends.append(finder.completes(begun, token))
            begun = finder.after(begun, token)
        assert (ends.index(True) if any(ends) else None) == expected


def test_stops_that_overlap_themselves_take_little_memory():
    stops = ["-" * 1020 + f"x{number}" for number in range(64)]
    tracemalloc.start()
    finder, begun = BeamStops(stops, [b"-" * 16, b"x", b"7"], {}), NOT_BEGUN
    for token in [0] * 70 + [1]:
        begun = finder.after(begun, token)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**20
    assert [finder.completes(begun, token) for token in range(3)] == [False, False, True]
