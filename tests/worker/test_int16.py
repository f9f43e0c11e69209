"""The second compute type, through a worker."""

import random

import pytest

from tests.support.adapters import attach, write_adapter
from tests.support.tiny_model import FAMILY_NAMES, write_tiny_model
from tests.support.worker import alone, ask, cpu_backend, make_worker, request, run
from tests.worker.schedules import PROCESSORS, mixed_requests
from tests.worker.test_adapters import on
from tests.worker.test_exactness import assert_any_schedule_gives

PROMPT = list(range(40, 100))


def in_int16(model, threads=1, **settings):
    return make_worker(model, cpu_backend(threads, "int16"), processors=PROCESSORS, **settings)


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_every_family_is_close_to_float32_under_another_fingerprint(tmp_path, family):
    model = write_tiny_model(tmp_path, family)
    workers = make_worker(model), in_int16(model)
    floats, integers = (ask(worker, PROMPT, 0, prompt_logprobs=0).prompt_scores for worker in workers)
    errors = sorted(abs(a.logprob - b.logprob) for a, b in zip(floats, integers, strict=True))
    assert 0 < errors[len(errors) // 2] < 2e-3  # the median, since rounding may choose another expert
    assert workers[0].ready.fingerprint != workers[1].ready.fingerprint


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_5_moe_text"])
def test_a_reply_is_the_same_in_any_schedule_beside_an_adapter(tmp_path, family):
    model = write_tiny_model(tmp_path, family)
    solo, worker = in_int16(model, speculation=False), in_int16(model, 2, step_tokens=40, kv_tokens=512)
    adapter = write_adapter(tmp_path / "adapter", model)
    [digest] = {attach(each, adapter) for each in (solo, worker)}
    requests = [*mixed_requests(2, count=12), on(digest, request(PROMPT, 9, logprobs=2))]
    expected = [alone(solo, begin) for begin in requests]
    for seed in range(2):
        assert_any_schedule_gives(expected, worker, requests, random.Random(seed))


def test_an_overflow_fails_its_own_request_alone(tmp_path):
    model = write_tiny_model(tmp_path, "llama")
    worker = in_int16(model)
    held = worker.read_adapter(str(write_adapter(tmp_path / "adapter", model, lora_alpha=1e38)))
    worker.attach(held)
    good, bad = request(PROMPT, 5, logprobs=1), request(PROMPT, 5, logprobs=1, adapter=held.digest)
    expected = alone(worker, good)
    worker.flush()
    first, second = run(worker, [bad, good])
    assert (first.reason, second) == ("numeric", expected)
