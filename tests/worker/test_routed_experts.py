"""Each position's experts: those that transformers chooses, whatever the schedule and the cache."""

import random

import msgspec
import pytest
import torch

from tests.support.adapters import attach, write_adapter
from tests.support.oracle import load_oracle, oracle_logprobs
from tests.support.tiny_model import VOCABULARY, write_tiny_model
from tests.support.worker import alone, ask, cpu_backend, make_worker, request, run
from tests.worker.schedules import PROCESSORS, mixed_requests
from tests.worker.test_exactness import assert_any_schedule_gives, solo_replies

MIXTURES = ["mixtral", "qwen3_moe", "granitemoe", "gpt_oss", "qwen3_5_moe_text", "gemma4_text"]
PROMPT = random.Random(0).choices(range(VOCABULARY), k=70)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("mixture"), "qwen3_moe")


def asking(begin, **params):
    return msgspec.structs.replace(begin, params=msgspec.structs.replace(begin.params, **params))


def experts_in_transformers(model, ids, routing):
    oracle, experts = load_oracle(model), torch.zeros(len(ids), *routing, dtype=torch.int64)
    layers = {
        each: int(name.split(".")[2]) for name, each in oracle.named_modules() if name.endswith(".experts")
    }

    def note(module, inputs):
        experts[:, layers[module]] = inputs[1]

    for module in layers:
        module.register_forward_pre_hook(note)
    oracle_logprobs(oracle, ids)
    return experts.flatten(1).tolist()


@pytest.mark.parametrize("family", MIXTURES)
def test_the_experts_are_those_of_transformers_in_its_order(tmp_path, family):
    """The tiny Qwen3 has a dense layer, which gives zeros."""
    model = write_tiny_model(tmp_path, family)
    worker = make_worker(model)
    assert "experts" in worker.ready.features
    reply = ask(worker, PROMPT, 9, seed=1, experts=0)
    assert reply.experts == experts_in_transformers(model, PROMPT + reply.tokens[:-1], worker.ready.routing)


def test_a_dense_model_declares_none(worker):
    assert ("experts" in worker.ready.features, worker.ready.routing) == (False, ())


@pytest.mark.parametrize(
    ("family", "step_tokens"), [("qwen3_moe", 64), ("gpt_oss", 3), ("qwen3_5_moe_text", 16)]
)
def test_no_schedule_changes_them_though_the_cache_was_filled_by_others(tmp_path, family, step_tokens):
    rng, model = random.Random(family), write_tiny_model(tmp_path, family)
    plain = [begin for begin in mixed_requests(2) if not begin.params.beams]
    plain += [request(PROMPT, 40, seed=2, allowed=(9, 11), bias=((9, 3),))]  # whose drafts often fail
    requests = [asking(begin, experts=rng.choice([0, rng.randrange(len(begin.ids) + 9)])) for begin in plain]
    expected = solo_replies(model, requests)
    for begin, reply in zip(requests, expected, strict=True):
        assert len(reply.experts) == max(len(begin.ids) + len(reply.tokens) - 1 - begin.params.experts, 0)
    worker = make_worker(model, cpu_backend(2), processors=PROCESSORS, step_tokens=step_tokens, kv_tokens=512)
    assert [reply.tokens for reply in run(worker, plain)] == [reply.tokens for reply in expected]
    assert_any_schedule_gives(expected, worker, requests, rng)


def test_preemption_neither_repeats_nor_loses_a_position(mixture):
    requests = [request([n, *PROMPT], 70, seed=3, experts=0) for n in range(4)]
    worker = make_worker(mixture, kv_tokens=256)
    assert run(worker, requests) == solo_replies(mixture, requests)
    assert worker.status().preemptions > 0


@pytest.mark.parametrize("loop", [{"allowed": (9,)}, {"grammar_kind": "regex", "grammar": "(X#Y){99}"}])
def test_drafted_positions_have_them_too(mixture, loop):
    begin = request([1, 2, 3], 60, seed=2, experts=0, **loop)
    drafting, plain = make_worker(mixture), make_worker(mixture, speculation=False)
    assert run(drafting, [begin]) == run(plain, [begin])
    assert drafting.status().steps < 0.7 * plain.status().steps


def test_a_cached_prompt_gives_them_in_one_step(mixture):
    worker = make_worker(mixture, step_tokens=8)
    generated = ask(worker, PROMPT, 9, experts=0)
    before = worker.status().steps
    assert ask(worker, PROMPT + generated.tokens, 0, experts=0).experts == generated.experts
    assert worker.status().steps == before + 1


@pytest.mark.parametrize("cut", [1, 26, 27])
def test_a_resumed_reply_gives_them_from_any_position(mixture, cut):
    """Complete, it is one id longer than the cache."""
    worker = make_worker(mixture, kv_tokens=96)
    whole = ask(worker, PROMPT, 27, seed=1, experts=0)
    for first in 0, len(PROMPT), len(PROMPT) + cut - 1:
        begin = request(PROMPT + whole.tokens[:cut], 27, seed=1, resume=cut, experts=first)
        assert alone(worker, begin).experts == whole.experts[first:]


def test_an_adapter_has_experts_of_its_own(mixture, tmp_path):
    worker = make_worker(mixture)
    digest = attach(worker, write_adapter(tmp_path, mixture))
    requests = [request(PROMPT, 0, experts=0, adapter=each) for each in ("", digest)]
    plain, adapted = run(worker, requests)
    assert plain.experts != adapted.experts == alone(worker, requests[1]).experts
