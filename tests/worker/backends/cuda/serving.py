"""A family through the real worker, with two adapters and the base in one batch."""

import random

import pytest
import torch

from tests.support.adapters import attach, write_adapter
from tests.support.tiny_model import VOCABULARY
from tests.support.worker import alone, make_worker, request, run

ADAPTERS = [{"rank": 12, "dtype": torch.bfloat16}, {"rank": 3, "seed": 1, "only": r"0\.(?!.*up_proj)"}]


def prompt(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def logprobs(reply):
    return [
        value
        for scores in reply.prompt_scores + reply.scores
        for value in (scores.logprob, *scores.top_logprobs)
    ]


def with_adapters(model, backend, length, **settings):
    """A worker, and a request for each adapter and for the base, whose prompt has that length."""
    worker = make_worker(model, backend, speculation=False, **settings)
    first, second = (
        attach(worker, write_adapter(model / str(number), model, **kind))
        for number, kind in enumerate(ADAPTERS)
    )
    asked = {"seed": 3, "top_p": 0.9, "logprobs": 2} | ({"experts": 0} if worker.ready.routing else {})
    return worker, [
        request(prompt(4), 2, adapter=first, **asked),
        request(prompt(length), 2, prompt_logprobs=1, prompt_start=length - 2, **asked),
        request(prompt(3), 2, adapter=second, **asked),
    ]


def assert_follows_the_cpu(cuda, model, length):
    found, expected = (run(*with_adapters(model, backend, length)) for backend in (cuda("float32"), None))
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.tokens, ours.experts, ours.reason) == (theirs.tokens, theirs.experts, "length")
        assert logprobs(ours) == pytest.approx(logprobs(theirs), abs=1e-4)


def assert_company_changes_no_bit(backend, model, length):
    worker, requests = with_adapters(model, backend, length)
    expected = [alone(worker, begin) for begin in requests]
    assert {reply.reason for reply in expected} == {"length"}
    assert run(*with_adapters(model, backend, length, step_tokens=length // 2 + 3)) == expected
