import random
import subprocess
import sys

import msgspec
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.tiny_model import CONFIGS, VOCABULARY, write_tiny_model
from tests.support.worker import alone, ask, cpu_backend, make_worker, request, run
from tests.worker.schedules import PROCESSORS, digest, mixed_requests


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    dtypes = {"gpt2": torch.float32, "qwen3": torch.float16}
    return {
        family: write_tiny_model(
            tmp_path_factory.mktemp(family), family, dtype=dtypes.get(family, torch.bfloat16)
        )
        for family in CONFIGS
    }


def solo_replies(model, requests):
    plain = make_worker(model, processors=PROCESSORS, speculation=False)
    return [alone(plain, begin) for begin in requests]


@pytest.mark.parametrize("seed", range(30))
def test_any_schedule_gives_each_request_its_solo_reply(models, seed):
    rng, model = random.Random(seed), models[list(CONFIGS)[seed % len(CONFIGS)]]
    requests = mixed_requests(seed)
    expected = solo_replies(model, requests)
    assert all(reply.reason in {"length", "stop"} for reply in expected)
    worker = make_worker(
        model,
        cpu_backend(threads=1 + seed % 2),
        processors=PROCESSORS,
        step_tokens=[1, 7, 64][seed % 3],
        kv_tokens=rng.choice([256, 512, 4096]),
        slots=rng.choice([1, 3, 64, 64]),
    )
    for _ in "cold", "warm":
        arrivals = [rng.choice([0, rng.randrange(60)]) for _ in requests]
        cancels = {slot: arrivals[slot] + rng.randrange(30) for slot in rng.sample(range(len(requests)), 3)}
        for reply, solo in zip(run(worker, requests, arrivals, cancels), expected, strict=True):
            if reply.reason == "cancel":
                assert reply.tokens == solo.tokens[: len(reply.tokens)]
            else:
                assert reply == solo


def test_preemption_is_counted_and_changes_nothing(tiny):
    rng = random.Random(1)
    prompts = [rng.choices(range(VOCABULARY), k=300) for _ in range(8)]
    requests = [request(prompt, 70, seed=3, logprobs=2, prompt_logprobs=2) for prompt in prompts]
    worker = make_worker(tiny, step_tokens=32, kv_tokens=2 * 352)
    assert run(worker, requests) == solo_replies(tiny, requests)
    assert worker.status().preemptions > 0


@pytest.mark.parametrize("family", CONFIGS)
def test_generated_tokens_score_the_same_as_a_prompt_on_another_replica(models, family):
    prompt = list(range(40, 140))
    generated = ask(make_worker(models[family]), prompt, 64, seed=11, logprobs=3, ids=(4,))
    other = make_worker(models[family], cpu_backend(threads=2), step_tokens=7)
    scored = ask(other, prompt + generated.tokens, 0, prompt_logprobs=3, ids=(4,), prompt_start=len(prompt))
    assert scored.prompt_scores == generated.scores
    assert len(generated.scores) == 64


def test_a_request_resumes_after_any_token(tiny):
    requests = [
        begin for begin in mixed_requests(4, count=36) if begin.max_new == 12 and not begin.params.beams
    ]
    worker = make_worker(tiny, processors=PROCESSORS)
    assert len(requests) > 4
    for begin, whole in zip(requests, solo_replies(tiny, requests), strict=True):
        for cut in range(1, len(whole.tokens) + 1):
            params = msgspec.structs.replace(begin.params, resume=cut)
            rest = alone(
                worker, msgspec.structs.replace(begin, ids=begin.ids + whole.tokens[:cut], params=params)
            )
            assert (rest.tokens, rest.scores, rest.reason) == (
                whole.tokens[cut:],
                whole.scores[cut:],
                whole.reason,
            )
            assert rest.prompt_scores == whole.prompt_scores


@pytest.mark.parametrize("mode", ["raw", "scaled", "processed"])
@pytest.mark.parametrize(
    "loop",
    [
        {"allowed": (9,)},
        {"grammar_kind": "regex", "grammar": "(X#Y){99}"},
        {"allowed": (9, 11), "bias": ((9, 3),)},
    ],
)
def test_speculation_saves_steps_and_changes_nothing(tiny, mode, loop):
    begin = request([1, 2, 3], 90, seed=2, temperature=0.8, logprobs=2, mode=mode, **loop)
    drafting, plain = make_worker(tiny), make_worker(tiny, speculation=False)
    assert run(drafting, [begin]) == run(plain, [begin])
    assert drafting.status().steps < 0.7 * plain.status().steps


def test_nan_left_in_a_recycled_page_reaches_no_other_request(tiny):
    begin = request(range(45), 20, seed=1, logprobs=1, prompt_logprobs=1)
    worker = make_worker(tiny)
    for units in worker._runner._cache.units.values():
        units[:] = float("nan")
    assert run(worker, [begin]) == solo_replies(tiny, [begin])


@pytest.mark.parametrize(
    "preamble",
    [
        "import os; os.environ['NUMBA_CPU_NAME'] = 'generic'",
        "from logitline_worker.backends.cpu import host; host.WIDE_REGISTERS = not host.WIDE_REGISTERS",
    ],
    ids=["no vector extensions", "the other tile shape"],
)
def test_the_instruction_set_changes_no_bit(models, preamble):
    program = f"{preamble}; import runpy; runpy.run_module('tests.worker.schedules', run_name='__main__')"
    command = [sys.executable, "-c", program, *map(str, models.values())]
    child = subprocess.run(command, capture_output=True, text=True, check=True)
    assert child.stdout.splitlines()[-1].split() == [digest(model) for model in models.values()]


def test_control_stock_torch_does_depend_on_the_batch(tiny):
    """The comparisons above could fail: the same model under stock kernels does not pass them."""
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    ids = torch.arange(100)[None]
    with torch.no_grad():
        in_a_prompt, by_itself = model(ids).logits[0, 0], model(ids[:, :1]).logits[0, 0]
    assert torch.allclose(in_a_prompt, by_itself, atol=1e-4)
    assert not torch.equal(in_a_prompt, by_itself)
