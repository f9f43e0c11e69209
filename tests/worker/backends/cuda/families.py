"""Every family through the real worker. The interpreter takes minutes, so `make test` leaves this out."""

import pytest

from tests.support.adapters import attach, write_adapter
from tests.support.tiny_model import FAMILY_NAMES, write_tiny_model
from tests.support.worker import alone, make_worker, request, run
from tests.worker.backends.cuda.serving import assert_company_changes_no_bit, assert_follows_the_cpu, prompt

PAST_THE_WINDOW = 44


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_float32_gives_the_cpus_tokens_and_experts(cuda, tmp_path, family):
    assert_follows_the_cpu(cuda, write_tiny_model(tmp_path, family), PAST_THE_WINDOW)


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_bfloat16_gives_a_reply_the_same_bits_in_any_company(cuda, tmp_path, family):
    assert_company_changes_no_bit(cuda("bfloat16"), write_tiny_model(tmp_path, family), 12)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_text"])
def test_forks_drafts_and_preemption_change_no_bit(cuda, tmp_path, family):
    """They go on from window pages or snapshots, and from the experts that others left in the cache."""
    model, backend = (
        write_tiny_model(tmp_path, family, num_hidden_layers=2, sliding_window=9),
        cuda("float16"),
    )
    stem, asked = prompt(44), {"seed": 1, "logprobs": 1, "experts": 0}
    requests = [
        request(stem, 2, **asked),
        request(stem[:37] + prompt(3, seed=1), 2, **asked),
        request([9] * 29, 7, allowed=(9, 11), bias=((9, 5),), **asked),
    ]
    plain = make_worker(model, backend, speculation=False)
    expected = [alone(plain, begin) for begin in requests]
    roomy = make_worker(model, backend)
    found = run(roomy, requests, arrivals=[0, 4, 0])
    assert found == expected and found[1].end.cached == 37
    rivals = [request([8, *stem[:29]], 5, **asked), requests[2]]
    cramped = make_worker(model, backend, kv_tokens=96, speculation=False)
    assert run(cramped, rivals) == [alone(plain, rivals[0]), expected[2]]
    assert cramped.status().preemptions or not cramped._runner.layout.windowed


def test_mxfp4_experts_follow_the_cpus(cuda, tmp_path):
    options = {"quantization_config": {"quant_method": "mxfp4"}, "num_hidden_layers": 2}
    assert_follows_the_cpu(cuda, write_tiny_model(tmp_path, "gpt_oss", **options), 5)


def test_an_adapter_that_overflows_fails_only_its_own_requests(cuda, tmp_path):
    model = write_tiny_model(tmp_path, "mixtral")
    worker = make_worker(model, cuda("float16"))
    wild = attach(worker, write_adapter(tmp_path, model, strength=1e30))
    tame = attach(worker, write_adapter(tmp_path, model, rank=2))
    requests = [request(prompt(3), 2, logprobs=1, adapter=each) for each in (wild, tame, "")]
    failed, *others = run(worker, requests)
    assert failed.reason == "numeric"
    assert others == [alone(worker, begin) for begin in requests[1:]]
