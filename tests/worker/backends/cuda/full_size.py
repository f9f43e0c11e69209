"""A worker with all its defaults and every slot busy, on two layers of Qwen3-8B's shape.

`make test-gpu` runs it, and its rehearsal does at a tiny shape.
"""

import random
import time

from benchmarks.gpu.random_model import INTERPRETED, SIZES
from tests.support.tiny_model import write_tiny_model
from tests.support.worker import alone, make_worker, request, run

SHAPE = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
LONGEST, NEW = (9, 2) if INTERPRETED else (3000, 64)


def test_it_passes_its_trial_and_a_full_batch_changes_no_bit(cuda, tmp_path, monkeypatch):
    sizes = {name: getattr(SIZES, name) for name in (*SHAPE, "max_position_embeddings")}
    model = write_tiny_model(tmp_path, "qwen3", vocab_size=max(SIZES.vocab_size, 301), **sizes)
    backend, rng, started = cuda("bfloat16"), random.Random(0), time.monotonic()
    if INTERPRETED:
        monkeypatch.setattr(backend, "trial_tokens", 4)
    worker = make_worker(model, backend, kv_tokens=None)
    print(f"ready in {time.monotonic() - started:.0f} s, with {worker.status().pages_total} pages")
    assert "exact" in worker.ready.features

    requests = [
        request(rng.choices(range(301), k=rng.randint(1, LONGEST)), NEW, seed=seed, top_p=0.9, logprobs=3)
        for seed in range(3 if INTERPRETED else worker.ready.slots + 8)
    ]
    together = run(worker, requests)
    assert {(reply.reason, reply.end.compiled) for reply in together} == {("length", 0)}
    for place in 0, len(requests) // 2, -1:
        assert alone(worker, requests[place]) == together[place]
