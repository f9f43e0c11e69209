"""Banned sequences, against vLLM's rule written out."""

import itertools
import random

import pytest
from msgspec.structs import replace

from logitline_protocol.shared import shared
from tests.support.tiny_model import VOCABULARY
from tests.support.worker import ask, make_worker, request, run

FEW = (66, 67, 68, 69)


@pytest.fixture(scope="module")
def workers(tiny):
    return make_worker(tiny, speculation=False), make_worker(tiny, slots=3)


def masked_after(banned, output):
    return {ids[-1] for ids in banned if len(ids) == 1 or tuple(output[1 - len(ids) :]) == ids[:-1]}


@pytest.mark.parametrize("rules", [{}, {"grammar_kind": "regex", "grammar": "(?s:.*)"}])
def test_just_the_banned_ids_are_masked_with_any_drafts_and_after_any_resume(workers, rules):
    plain, drafting = workers
    rng = random.Random(5)
    longer = [ids for size in (2, 3, 4) for ids in itertools.product(FEW, repeat=size) if ids[-1] != FEW[0]]
    banned = shared((*rng.sample(longer, 30), (FEW[3],), *((FEW[0], token) for token in range(100, 290))))
    # The prompt makes the drafter guess, banned sequences included.
    prompt = rng.choices(FEW, k=60)
    rules = rules | {"logprobs": VOCABULARY, "mode": "processed", "bias": tuple((token, 12) for token in FEW)}
    possible = set(ask(plain, prompt, 1, **rules).scores[0].top_ids)
    begin = request(prompt, 24, banned=banned, **rules)
    [whole] = run(plain, [begin])
    assert len(whole.tokens) == 24 and set(whole.tokens) <= set(FEW)
    for count, scores in enumerate(whole.scores):
        assert set(scores.top_ids) == possible - masked_after(banned, whole.tokens[:count])
    resumes = [
        replace(begin, ids=prompt + whole.tokens[:count], params=replace(begin.params, resume=count))
        for count in range(24)
    ]
    for count, rest in enumerate(run(drafting, resumes)):
        assert (rest.tokens, rest.scores) == (whole.tokens[count:], whole.scores[count:])


def test_bans_that_leave_no_token_end_the_reply(workers):
    reply = ask(workers[0], [1], 4, allowed=(66,), banned=((66, 66, 66),))
    assert (reply.tokens, reply.reason) == ([66, 66], "numeric")
