"""A group of any size has the fingerprint and the bits of one process. every_family.py has more cases."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from logitline_protocol.engine import LoadError
from logitline_worker.backends.group.rank import Rank
from logitline_worker.checkpoint.checkpoint import Checkpoint
from tests.support.adapters import attach, write_adapter
from tests.support.gguf_files import convert, random_blocks, write_gguf, write_source
from tests.support.groups import group, on_the_cpu
from tests.support.tiny_model import VOCABULARY, write_tiny_model
from tests.support.worker import cpu_backend, make_worker, request, run
from tests.worker.schedules import PROCESSORS, mixed_requests
from tests.worker.test_adapters import on
from tests.worker.test_exactness import assert_any_schedule_gives

# Two ranks divide three heads unevenly.
HEADS = {"num_key_value_heads": 3, "linear_num_key_heads": 3, "linear_num_value_heads": 6}
HYBRID = "qwen3_5_moe_text"
PROMPT = random.Random(0).sample(range(VOCABULARY), 50)
EVERY_LOGIT = request(PROMPT, 3, seed=1, logprobs=VOCABULARY, prompt_logprobs=2)


@pytest.fixture(scope="module")
def groups(tiny):
    with group(2, tiny) as two, group(3, tiny) as three:
        yield two, three


@pytest.fixture(scope="module")
def int16_groups(tiny):
    with group(2, tiny, on_the_cpu("int16")) as two, group(3, tiny, on_the_cpu("int16")) as three:
        yield two, three


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("hybrid"), HYBRID, **HEADS)


def assert_same_bits(model, alone, groups, folder):
    """In a batch of the model and two adapters, which every rank must put in one order."""
    adapters = [write_adapter(folder / f"adapter-{rank}", model, rank=rank) for rank in (4, 24)]
    outcomes = []
    for backend in alone, *groups:
        worker = make_worker(model, backend, kv_tokens=512)
        digests = [attach(worker, adapter) for adapter in adapters]
        replies = run(worker, [on(digests[0], EVERY_LOGIT), EVERY_LOGIT, on(digests[1], EVERY_LOGIT)])
        assert replies[0] != replies[1] != replies[2] and replies[1].reason == "length"
        outcomes.append((worker.ready, digests, replies))
    assert all(outcome == outcomes[0] for outcome in outcomes)


@pytest.mark.parametrize("family", ["gpt2", "olmo2", HYBRID])
def test_float32(tmp_path, groups, family):
    assert_same_bits(write_tiny_model(tmp_path, family, **HEADS), cpu_backend(), groups, tmp_path)


def test_experts_in_mxfp4(tmp_path, groups):
    quantized = {"quantization_config": {"quant_method": "mxfp4"}, "intermediate_size": 96}
    assert_same_bits(
        write_tiny_model(tmp_path, "gpt_oss", **HEADS, **quantized), cpu_backend(), groups, tmp_path
    )


def test_int16(tmp_path, int16_groups, family="llama"):
    model = write_tiny_model(tmp_path, family, **HEADS)
    assert_same_bits(model, cpu_backend(dtype="int16"), int16_groups, tmp_path)


def test_a_gguf_file_of_mixed_types(tmp_path, int16_groups, family=HYBRID):
    """OLMo's ranks get unlike parts of one joined matrix, and the hybrid's b and a have no whole strips."""
    sizes = HEADS | {"hidden_size": 256, "head_dim": 32, "linear_num_value_heads": 48}
    metadata, tensors = convert(write_source(tmp_path, family, **sizes))
    generator, kinds = np.random.default_rng(0), {"attn_q": "Q4_K", "attn_v": "Q6_K", "token_embd": "Q5_K"}
    for name, tensor in tensors.items():
        if kind := kinds.get(name.removesuffix(".weight").rpartition(".")[2]):
            tensors[name] = kind, random_blocks(kind, tensor.shape, generator)
    model = write_gguf(tmp_path / "mixed.gguf", metadata, tensors, "Q8_0")
    assert_same_bits(model, cpu_backend(dtype="int16"), int16_groups, tmp_path)


def test_any_schedule_with_beams_grammars_routed_experts_and_a_draft_model(
    tmp_path, tiny, groups, family="gpt_oss", size=2
):
    model = write_tiny_model(tmp_path, family, **HEADS)
    requests = [request(PROMPT, 9, seed=1, experts=0), *mixed_requests(size, count=9)]
    expected = run(make_worker(model, processors=PROCESSORS), requests)
    assert expected[0].experts and expected[-1].beams
    settings = {"kv_tokens": 512, "step_tokens": 64, "draft_model": Checkpoint(str(tiny), print)}
    worker = make_worker(model, groups[size - 2], processors=PROCESSORS, **settings)
    assert_any_schedule_gives(expected, worker, requests, random.Random(size))


def test_weights_are_staged_while_steps_go_on_and_keep_the_adapters(tmp_path, hybrid, groups):
    updated, adapter = (
        write_tiny_model(tmp_path, HYBRID, seed=1, **HEADS),
        write_adapter(tmp_path / "a", hybrid),
    )
    alone, worker = make_worker(hybrid), make_worker(hybrid, groups[0])
    attach(alone, adapter)
    requests = [EVERY_LOGIT, on(attach(worker, adapter), EVERY_LOGIT)]
    before = run(alone, requests)
    with ThreadPoolExecutor() as pool:
        staging = pool.submit(worker.stage, str(updated))
        while not staging.done():
            assert run(worker, requests) == before
    worker.switch(staging.result(), "next")
    alone.load(str(updated), "next")
    assert (worker.ready, run(worker, requests)) == (alone.ready, run(alone, requests))
    assert run(worker, requests) != before


def test_a_failed_update_changes_nothing_and_what_is_let_go_is_freed(tmp_path, hybrid):
    broken = write_tiny_model(tmp_path, HYBRID, **HEADS)
    tensors = load_file(broken / "model.safetensors")
    tensors["lm_head.weight"][-1] = torch.nan
    save_file(tensors, broken / "model.safetensors")
    with group(2, hybrid) as backend:
        worker = make_worker(hybrid, backend)
        before = run(worker, [EVERY_LOGIT])
        with pytest.raises(LoadError, match="weight holds NaN"):
            worker.load(str(broken), "broken")
        worker.load(str(hybrid), "again")
        worker.detach(attach(worker, write_adapter(tmp_path / "a", hybrid)))
        gc.collect()
        assert run(worker, [EVERY_LOGIT]) == before
        assert len(backend.rank.held) == 2  # one model and its cache


def test_another_machine_may_keep_the_model_elsewhere_but_not_have_other_weights(tmp_path, hybrid):
    with group(2, hybrid, own_model=write_tiny_model(tmp_path, HYBRID, **HEADS)) as backend:
        assert make_worker(hybrid, backend).ready == make_worker(hybrid).ready
        write_tiny_model(tmp_path, HYBRID, seed=1, **HEADS)
        with pytest.raises(LoadError, match="rank 1 has other weights than rank 0"):
            make_worker(hybrid, backend)
        (tmp_path / "model.safetensors").unlink()
        with pytest.raises(LoadError, match=r"rank 1: .* has no model\.safetensors"):
            make_worker(hybrid, backend)


def test_a_rank_that_lives_but_keeps_a_step_waiting_is_lost(hybrid, monkeypatch):
    losses, obey = [], Rank.obey
    with group(2, hybrid, lose=losses.append) as backend:
        worker = make_worker(hybrid, backend)
        monkeypatch.setattr(Rank, "obey", lambda rank, order: None if rank.peers.rank else obey(rank, order))
        backend.rank.peers.patience = timedelta(seconds=0.1)
        with pytest.raises(RuntimeError):
            run(worker, [EVERY_LOGIT])
    assert losses[0].startswith("rank 1 is lost in a step")
