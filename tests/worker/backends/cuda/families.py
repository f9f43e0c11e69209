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


@pytest.mark.parametrize(
    ("family", "first"), [("gpt_oss", "sliding_attention"), ("qwen3_5_moe_text", "linear_attention")]
)
def test_forks_and_drafts_change_no_bit(cuda, tmp_path, family, first):
    """They go on from window pages or snapshots, and from the experts that others left in the cache."""
    layers = {"num_hidden_layers": 2, "layer_types": [first, "full_attention"], "sliding_window": 9}
    model, backend = write_tiny_model(tmp_path, family, **layers), cuda("float16")
    stem, asked = prompt(37), {"seed": 1, "logprobs": 1, "experts": 0}
    requests = [
        request(stem, 2, **asked),
        request(stem + prompt(3, seed=1), 2, **asked),
        request([9] * 9, 9, allowed=(9, 11), bias=((9, 9),), **asked),
    ]
    plain, busy = make_worker(model, backend, speculation=False), make_worker(model, backend)
    found = run(busy, requests, arrivals=[0, 3, 0])
    assert found == [alone(plain, begin) for begin in requests]
    assert found[1].end.cached == 37 and busy.status().steps < 9


def test_preemption_changes_no_bit_of_a_windowed_mixture(cuda, tmp_path):
    model = write_tiny_model(tmp_path, "gpt_oss", num_hidden_layers=2, sliding_window=9)
    worker = make_worker(model, cuda("float16"), kv_tokens=96, speculation=False)
    requests = [request(prompt(30, seed), 4, seed=1, logprobs=1, experts=0) for seed in range(2)]
    assert run(worker, requests) == [alone(worker, begin) for begin in requests]
    assert worker.status().preemptions


def test_mxfp4_experts_follow_the_cpus(cuda, tmp_path):
    options = {"quantization_config": {"quant_method": "mxfp4"}, "num_hidden_layers": 2}
    assert_follows_the_cpu(cuda, write_tiny_model(tmp_path, "gpt_oss", **options), 5)


def test_an_adapter_that_overflows_fails_only_its_own_requests(cuda, tmp_path):
    model = write_tiny_model(tmp_path, "mixtral")
    worker = make_worker(model, cuda("float16"))
    wild = attach(worker, write_adapter(tmp_path / "wild", model, strength=1e30))
    tame = attach(worker, write_adapter(tmp_path / "tame", model, rank=2))
    requests = [request(prompt(3), 2, logprobs=1, adapter=each) for each in (wild, tame, "")]
    failed, *others = run(worker, requests)
    assert failed.reason == "numeric"
    assert others == [alone(worker, begin) for begin in requests[1:]]
