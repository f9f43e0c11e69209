"""The promise, with adapters in the batch."""

import hashlib
import random
import shutil

import msgspec
import pytest
import torch

from tests.support.adapters import attach, write_adapter
from tests.support.tiny_model import write_tiny_model
from tests.support.worker import alone, cpu_backend, make_worker, request, run
from tests.worker.schedules import PROCESSORS, mixed_requests
from tests.worker.test_exactness import assert_any_schedule_gives

PROMPT = list(range(40, 140))
KINDS = [{"rank": 16, "dtype": torch.bfloat16}, {"rank": 35, "seed": 1}, {"rank": 3, "only": r"1\..*[vnc]_p"}]


def on(adapter, begin):
    return msgspec.structs.replace(begin, params=msgspec.structs.replace(begin.params, adapter=adapter))


@pytest.mark.parametrize(
    ("family", "step_tokens", "dtype"),
    [("llama", 264, "float32"), ("mistral", 16, "int16"), ("qwen3_5_moe_text", 64, "float32")],
)
def test_a_reply_among_other_adapters_is_the_one_that_it_gets_alone(tmp_path, family, step_tokens, dtype):
    """Every request comes on the base and on each adapter, so a cache that mixed them would be hit."""
    model = write_tiny_model(tmp_path, family)
    folders = [write_adapter(tmp_path / str(n), model, **kind) for n, kind in enumerate(KINDS)]
    plain = mixed_requests(1, count=9)
    solo = make_worker(model, cpu_backend(1, dtype), processors=PROCESSORS, speculation=False)
    requests, expected = plain.copy(), [alone(solo, begin) for begin in plain]
    worker = make_worker(
        model, cpu_backend(2, dtype), processors=PROCESSORS, step_tokens=step_tokens, kv_tokens=2048
    )
    for folder in folders:
        [digest] = {attach(each, folder) for each in (solo, worker)}
        requests += [on(digest, begin) for begin in plain]
        replies = [alone(solo, on(digest, begin)) for begin in plain]
        assert replies != expected[: len(plain)]
        expected += replies
    for seed in range(2):
        assert_any_schedule_gives(expected, worker, requests, random.Random(seed))


def test_the_digest_and_the_bits_of_an_adapter_stay_as_they_are(worker, tiny, tmp_path):
    """Stored scores hold fingerprints that are made from the digest."""
    digest = attach(worker, write_adapter(tmp_path, tiny, rank=20, dtype=torch.bfloat16))
    reply = alone(worker, request(PROMPT, 9, seed=1, logprobs=2, prompt_logprobs=2, adapter=digest))
    bits = hashlib.sha256(repr((reply.tokens, reply.scores, reply.prompt_scores)).encode()).hexdigest()[:16]
    assert (digest, bits) == ("f78f33c579c6936a5cab855198f60610", "c115bc9eba8c22a5")


def test_a_prefix_is_shared_within_an_adapter_and_not_across(worker, tiny, tmp_path):
    first, second = (attach(worker, write_adapter(tmp_path, tiny, seed=seed)) for seed in (0, 1))
    adapters = ["", first, second] * 2
    replies = run(worker, [request(PROMPT, 1, prompt_logprobs=1, adapter=each) for each in adapters])
    assert [reply.end.cached for reply in replies] == [0, 0, 0, 100, 100, 100]
    assert replies[:3] == replies[3:]
    assert len({reply.prompt_scores[-1].logprob for reply in replies}) == 3


def test_drafts_are_checked_under_the_adapter(tiny, tmp_path):
    drafting, plain = make_worker(tiny), make_worker(tiny, speculation=False)
    [digest] = {attach(worker, write_adapter(tmp_path, tiny)) for worker in (drafting, plain)}
    begin = request([1, 2, 3], 90, seed=2, logprobs=2, allowed=(9,), adapter=digest)
    assert run(drafting, [begin]) == run(plain, [begin])
    assert drafting.status().steps < 0.7 * plain.status().steps


def test_an_adapter_outlives_its_files_and_the_weights(worker, tiny, tmp_path):
    updated, folder = write_tiny_model(tmp_path / "new", seed=1), write_adapter(tmp_path / "adapter", tiny)
    fresh, compilations = make_worker(updated), cpu_backend().compilations
    [digest] = {attach(each, folder) for each in (worker, fresh)}
    begin = request(PROMPT, 9, logprobs=1, adapter=digest)
    before = alone(worker, begin)
    with (folder / "adapter_model.safetensors").open("r+b") as file:
        file.write(bytes(1 << 16))
    shutil.rmtree(folder)
    assert alone(worker, begin) == before
    worker.load(str(updated), "updated")
    assert alone(worker, begin) == alone(fresh, begin) != before
    assert cpu_backend().compilations == compilations


def test_an_adapter_that_overflows_fails_only_its_own_requests(worker, tiny, tmp_path):
    wild = attach(worker, write_adapter(tmp_path, tiny, strength=1e30, lora_alpha=1e30))
    tame = attach(worker, write_adapter(tmp_path, tiny, rank=2))
    requests = [request(PROMPT, 5, logprobs=1, adapter=each) for each in (wild, tame, "")]
    failed, *others = run(worker, requests)
    assert failed.reason == "numeric"
    assert others == [alone(worker, begin) for begin in requests[1:]]
