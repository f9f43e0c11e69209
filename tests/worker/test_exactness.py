import os
import random
import subprocess
import sys

import msgspec
import pytest
import torch
from transformers import AutoModelForCausalLM

from logitline_worker.backends.cpu import host
from tests.support.tiny_model import FAMILY_NAMES, VOCABULARY, write_tiny_model
from tests.support.worker import alone, ask, cpu_backend, make_worker, request, run
from tests.worker.backends.test_cpu_integers import DIGEST
from tests.worker.schedules import PROCESSORS, digest, mixed_requests

# Every family runs once. One with each kind of cache runs under more schedules.
CASES = [(family, 0) for family in FAMILY_NAMES] + [
    (family, seed) for family in ("llama", "mistral", "qwen3_5_text") for seed in (1, 2)
]
# It compiles for itself, since the usual compiling process would not know of the other tile shape.
ON_ANOTHER_PROCESSOR = """
import runpy
from logitline_worker.backends.cpu import host
host.WIDE_REGISTERS = {wide}
from logitline_worker.backends.cpu import build
build.Kernels._load = lambda self, new: self._compiled.update(zip(new, map(build._compile, new)))
runpy.run_module("tests.worker.backends.test_cpu_integers", run_name="__main__")
runpy.run_module("tests.worker.schedules", run_name="__main__")
"""


def tiny_model(folder, family, seed=0):
    dtype = {"gpt2": torch.float32, "qwen3": torch.float16}.get(family, torch.bfloat16)
    return write_tiny_model(folder / f"{family}-{seed}", family, seed=seed, dtype=dtype)


def solo_replies(model, requests):
    plain = make_worker(model, processors=PROCESSORS, speculation=False)
    return [alone(plain, begin) for begin in requests]


def assert_any_schedule_gives(expected, worker, requests, rng):
    arrivals = [rng.choice([0, rng.randrange(60)]) for _ in requests]
    cancels = {slot: arrivals[slot] + rng.randrange(30) for slot in rng.sample(range(len(requests)), 3)}
    for reply, solo in zip(run(worker, requests, arrivals, cancels), expected, strict=True):
        if reply.reason == "cancel":
            assert reply.tokens == solo.tokens[: len(reply.tokens)]
        else:
            assert reply == solo


def assert_resumes(worker, begin, whole, cut):
    params = msgspec.structs.replace(begin.params, resume=cut)
    [rest] = run(worker, [msgspec.structs.replace(begin, ids=begin.ids + whole.tokens[:cut], params=params)])
    assert (rest.tokens, rest.scores, rest.reason) == (whole.tokens[cut:], whole.scores[cut:], whole.reason)
    assert rest.prompt_scores == whole.prompt_scores


@pytest.mark.parametrize(("family", "seed"), CASES)
def test_every_request_gets_the_reply_that_it_gets_alone_on_a_fresh_worker(tmp_path, family, seed):
    """After a weight update, in any schedule, with a cold or warm cache, resumed, and scored as a prompt."""
    rng, turn = random.Random(f"{family} {seed}"), sum(family.encode()) + seed
    model, prompt = tiny_model(tmp_path, family), list(range(40, 140))
    looping = request(prompt, 40, seed=2, logprobs=2, allowed=(9, 11), bias=((9, 3),))
    requests = [request(prompt, 40, seed=11, logprobs=3, ids=(4,)), looping, *mixed_requests(turn)]
    expected = solo_replies(model, requests)
    assert all(reply.reason in {"length", "stop"} for reply in expected)

    worker = make_worker(
        tiny_model(tmp_path, family, seed=1),
        cpu_backend(threads=1 + turn % 2),
        processors=PROCESSORS,
        step_tokens=[3, 16, 64][turn % 3],
        kv_tokens=rng.choice([256, 512, 4096]),
        slots=rng.choice([1, 3, 64, 64]),
    )
    assert run(worker, requests[:1]) != expected[:1]
    worker.load(str(model), "updated")
    for _ in "cold", "warm":
        assert_any_schedule_gives(expected, worker, requests, rng)

    resumable = [pair for pair in zip(requests, expected, strict=True) if len(pair[1].tokens) > 1]
    for begin, whole in rng.sample(resumable, 3):
        assert_resumes(worker, begin, whole, rng.randint(1, len(whole.tokens)))
        worker.flush()

    generated = expected[0]
    for _ in "cold", "warm":
        scored = ask(
            worker, prompt + generated.tokens, 0, prompt_logprobs=3, ids=(4,), prompt_start=len(prompt)
        )
        assert scored.prompt_scores == generated.scores and len(generated.scores) == 40


def test_preemption_is_counted_and_changes_nothing(tiny):
    rng = random.Random(1)
    prompts = [rng.choices(range(VOCABULARY), k=300) for _ in range(8)]
    requests = [request(prompt, 70, seed=3, logprobs=2, prompt_logprobs=2) for prompt in prompts]
    worker = make_worker(tiny, step_tokens=32, kv_tokens=2 * 352)
    assert run(worker, requests) == solo_replies(tiny, requests)
    assert worker.status().preemptions > 0


def test_a_request_resumes_after_any_token(tiny):
    requests = [
        begin for begin in mixed_requests(4, count=36) if begin.max_new == 12 and not begin.params.beams
    ]
    worker = make_worker(tiny, processors=PROCESSORS)
    assert len(requests) > 4
    for begin, whole in zip(requests, solo_replies(tiny, requests), strict=True):
        for cut in range(1, len(whole.tokens) + 1):
            worker.flush()
            assert_resumes(worker, begin, whole, cut)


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


@pytest.mark.parametrize("family", ["mistral", "qwen3_5_text"])
def test_nan_left_in_recycled_memory_reaches_no_other_request(tmp_path, family):
    tiny = tiny_model(tmp_path, family)
    begin = request(range(45), 20, seed=1, logprobs=1, prompt_logprobs=1)
    worker = make_worker(tiny)
    for units in worker._runner._cache.units.values():
        units[:] = float("nan")
    assert run(worker, [begin]) == solo_replies(tiny, [begin])


def test_neither_the_instruction_set_nor_the_tile_shape_changes_a_bit(tmp_path):
    """Both differ in one run, because each set of kernels takes half a minute to compile."""
    models = [
        tiny_model(tmp_path, family) for family in ("gpt2", "qwen3", "mistral", "gpt_oss", "qwen3_5_text")
    ]
    program = ON_ANOTHER_PROCESSOR.format(wide=not host.WIDE_REGISTERS)
    command = [sys.executable, "-c", program, *map(str, models)]
    printed = subprocess.check_output(command, env=os.environ | {"NUMBA_CPU_NAME": "generic"}, text=True)
    assert DIGEST in printed.splitlines()
    assert printed.splitlines()[-1].split() == [digest(model) for model in models]


def test_control_stock_torch_does_depend_on_the_batch(tiny):
    """The comparisons above could fail: the same model under stock kernels does not pass them."""
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    ids = torch.arange(100)[None]
    with torch.no_grad():
        in_a_prompt, by_itself = model(ids).logits[0, 0], model(ids[:, :1]).logits[0, 0]
    assert torch.allclose(in_a_prompt, by_itself, atol=1e-4)
    assert not torch.equal(in_a_prompt, by_itself)
