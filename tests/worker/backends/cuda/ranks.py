"""CUDA ranks in the interpreter, with the all-gather over gloo. `make test-groups` runs it."""

import threading

import pytest
from triton.runtime.interpreter import GridExecutor

from logitline_worker.backends.group import collectives
from tests.support.groups import group
from tests.support.tiny_model import write_tiny_model
from tests.support.worker import run
from tests.worker.backends.cuda.serving import with_adapters
from tests.worker.backends.group.test_same_bits import HEADS

CASES = [
    ("llama", "bfloat16", 2),
    ("olmo2", "bfloat16", 3),
    ("gpt2", "float32", 2),
    ("gpt_oss", "float16", 2),
    ("gemma4_text", "bfloat16", 2),
    ("qwen3_5_moe_text", "bfloat16", 3),
]


@pytest.fixture(autouse=True)
def in_threads(cuda, monkeypatch):
    """The interpreter runs one kernel at a time."""
    lock, launch = threading.Lock(), GridExecutor.__call__

    def locked(*arguments, **named):
        with lock:
            launch(*arguments, **named)

    monkeypatch.setattr(GridExecutor, "__call__", locked)
    monkeypatch.setattr(collectives, "SendingPeers", collectives.GatheringPeers)


@pytest.mark.parametrize(("family", "dtype", "size"), CASES)
def test_a_group_has_one_devices_bits_with_adapters_in_the_batch(cuda, tmp_path, family, dtype, size):
    layers = {"qwen3_5_moe_text": {"layer_types": ["linear_attention", "full_attention"]}}.get(family, {})
    layers |= {} if family == "gemma4_text" else {"num_hidden_layers": 2}
    model, backend = write_tiny_model(tmp_path, family, **HEADS, **layers), cuda(dtype)
    alone, requests = with_adapters(model, backend, 6)
    expected = run(alone, requests)
    assert {reply.reason for reply in expected} == {"length"}
    with group(size, model, lambda rank: backend) as ranks:
        worker, _ = with_adapters(model, ranks, 6)
        assert (worker.ready, run(worker, requests)) == (alone.ready, expected)
