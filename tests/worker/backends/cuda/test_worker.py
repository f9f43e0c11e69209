"""Whole models through the real worker."""

import os
import subprocess
import sys

import pytest
import torch
from msgspec.structs import replace

from benchmarks.gpu.random_model import TINY
from logitline_protocol import codec
from logitline_protocol.engine import LoadError
from logitline_protocol.lines import Hello, Ready
from logitline_worker.backends.cuda.device import Gpu
from logitline_worker.checkpoint.tensors import Tensors
from logitline_worker.graph.ops import Embed
from logitline_worker.graph.values import Graph
from logitline_worker.models.registry import build
from tests.support.graphs import given
from tests.support.tiny_model import write_tiny_model
from tests.support.worker import Reply, alone, ask, make_worker, request, run
from tests.worker.backends.cuda.serving import assert_follows_the_cpu, prompt


def worker_process(model, *options, through=(), **environment):
    command = [sys.executable, "-m", *through, "logitline_worker", str(model), *options]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, **pipes, text=True, env=os.environ | environment)


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss", "qwen3_5_text"])
def test_float32_gives_the_cpus_tokens_and_experts_with_adapters_in_the_batch(cuda, tmp_path, family):
    """families.py has the others."""
    model = write_tiny_model(tmp_path, family, num_hidden_layers=2, sliding_window=5)
    assert_follows_the_cpu(cuda, model, 9)


def test_a_reply_has_the_same_bits_in_any_batch_chunking_and_cache_state(cuda, tiny):
    backend, shared = cuda("bfloat16"), prompt(29)
    requests = [
        request(shared, 5, seed=1, logprobs=2, top_k=20, mode="processed", frequency_penalty=0.5),
        request(shared[:27] + prompt(3, seed=1), 4, seed=2, logprobs=1, ids=(7, 8), temperature=0.7),
        request([5, 6] * 3, 3, temperature=0, logprobs=0, prompt_logprobs=1, bias=((5, 6.0), (6, 6.0))),
    ]
    plain = make_worker(tiny, backend, speculation=False)
    expected = [alone(plain, begin) for begin in requests]
    assert run(make_worker(tiny, backend, step_tokens=7), requests, arrivals=[0, 5, 1]) == expected
    assert run(plain, requests) == expected
    cramped = make_worker(tiny, backend, kv_tokens=96)
    assert run(cramped, requests[:2]) == expected[:2]
    assert cramped.status().preemptions

    plain.flush()
    ids = requests[1].ids
    scored = ask(plain, ids + expected[1].tokens, 0, prompt_logprobs=1, prompt_start=len(ids), ids=(7, 8))
    assert scored.prompt_scores == expected[1].scores


def test_beams_follow_the_cpus(cuda, tiny):
    found, expected = (ask(make_worker(tiny, b), prompt(6), 3, beams=2) for b in (cuda("float32"), None))
    assert [beam[-1].tokens for beam in found.beams] == [beam[-1].tokens for beam in expected.beams]
    assert [beam[0] for beam in found.beams] == pytest.approx([beam[0] for beam in expected.beams], abs=2e-5)


def test_a_worker_process_gives_the_same_bits(cuda, tiny):
    begin, reply = request(prompt(5), 2, seed=4, logprobs=2), Reply()
    with worker_process(tiny, "--device=cuda", through=["tests.support.interpreter"]) as process:
        print(codec.encode(Hello()), codec.encode(begin), sep="\n", file=process.stdin, flush=True)
        ready = codec.decode_reply(process.stdout.readline().strip())
        while not reply.end:
            reply.take(codec.decode_reply(process.stdout.readline().strip()))
    worker = make_worker(tiny, cuda("bfloat16"))
    assert isinstance(ready, Ready) and ready.fingerprint == worker.ready.fingerprint
    assert (reply, reply.end.compiled) == (alone(worker, begin), 0)


def test_each_compute_type_has_its_own_fingerprint(cuda, tiny):
    backends = [None, *map(cuda, ("bfloat16", "float16", "float32"))]
    assert len({make_worker(tiny, backend).ready.fingerprint for backend in backends}) == 4


@pytest.mark.parametrize(
    ("interpret", "need"), [("0", "an NVIDIA GPU, and "), ("1", "TRITON_INTERPRET unset: ")]
)
def test_asking_for_cuda_without_a_gpu_is_one_line(tiny, interpret, need):
    with worker_process(
        tiny, "--device=cuda", TRITON_INTERPRET=interpret, CUDA_VISIBLE_DEVICES=""
    ) as process:
        assert process.wait(timeout=120) == 2
        (line,) = process.stderr.readlines()
    assert line.startswith(f"error: --device cuda needs {need}")


@pytest.mark.parametrize(
    ("name", "message"), [("cuda:2", "last visible GPU is cuda:1"), ("cuda:1", "is sm_75")]
)
def test_a_missing_or_old_gpu_is_named(monkeypatch, name, message):
    old = type("Properties", (), {"name": "T4", "major": 7, "minor": 5})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: old)
    with pytest.raises(LoadError, match=message):
        Gpu(name)


def test_an_update_without_room_leaves_the_old_weights_serving(cuda, tiny, tmp_path, monkeypatch):
    def full(*arguments):
        raise torch.OutOfMemoryError

    worker, begin = make_worker(tiny, cuda("bfloat16")), request(prompt(3), 1, logprobs=1)
    before, newer = alone(worker, begin), str(write_tiny_model(tmp_path, seed=1))
    with (
        monkeypatch.context() as patch,
        pytest.raises(LoadError, match="too little free memory for the weights"),
    ):
        patch.setattr(torch.Tensor, "to", full)
        worker.load(newer, "2")
    assert alone(worker, begin) == before
    worker.load(newer, "2")
    assert alone(worker, begin) == alone(make_worker(newer, cuda("bfloat16")), begin) != before


@pytest.mark.parametrize(("free_mib", "cache_mib"), [(3072 + 4000, 3998), (1000, 498), (6, 3)])
def test_the_cache_takes_the_free_memory_less_room_to_work_and_to_update(
    cuda, monkeypatch, free_mib, cache_mib
):
    backend, graph = cuda("bfloat16"), Graph()
    graph.add(Embed(given(torch.zeros(1024, 1024))))  # 2 MiB in the compute type
    monkeypatch.setattr(backend.device, "free_bytes", lambda: (free_mib + 2) << 20)
    assert backend.cache_bytes(graph) == cache_mib << 20


def test_a_page_holds_a_float32_residual_and_the_cache_at_most_four_million_tokens(cuda, monkeypatch):
    sizes = {"num_hidden_layers": 4, "num_key_value_heads": 2, "head_dim": 64, "hidden_size": 256}
    backend, graph = cuda("bfloat16"), build(replace(TINY, **sizes), Tensors())
    page = backend.bytes_of(backend.prepare(graph).layout).pages
    assert page == 32 * (4 * 2 * 2 * 64 * 2 + 256 * 4 + 4 * 64 * 2)
    monkeypatch.setattr(backend.device, "free_bytes", lambda: 80 << 30)
    assert backend.cache_bytes(graph) == 2**22 // 32 * page


def test_weights_that_cannot_fit_are_refused_at_the_start_and_in_an_update(cuda, tiny, monkeypatch):
    backend = cuda("bfloat16")
    worker = make_worker(tiny, backend)
    monkeypatch.setattr(backend.device, "free_bytes", lambda: 1000)
    for load in lambda: make_worker(tiny, backend), lambda: worker.load(str(tiny), "2"):
        with pytest.raises(LoadError, match=r"weights take 0\.0 GiB, and the GPU has 0\.0 GiB free"):
            load()
