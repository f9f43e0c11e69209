"""A later family's fingerprint keeps its bits, and the same bits keep theirs. Never record one anew."""

import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from logitline_worker.checkpoint.tensors import Tensors
from logitline_worker.models.fingerprint import fingerprint as fingerprint_of
from logitline_worker.models.registry import build, read_family
from tests.release.checkpoints import hashes
from tests.release.pins import digest
from tests.support.worker import ask, make_worker

_SIZES = {"vocab_size": 301, "hidden_size": 96, "intermediate_size": 112, "num_hidden_layers": 4}
_SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "sliding_window": 40}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
_GEMMA4 = {"head_dim": 16, "global_head_dim": 32, "attention_k_eq_v": True, "final_logit_softcapping": 6.0}
_GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 1}
_GEMMA4 |= {"vocab_size_per_layer_input": 301, "hidden_size_per_layer_input": 16}
PINS = [
    ("gpt_neox", {}, "0b3edb1b37fdc8cb", "f12592e595318be6"),
    ("olmo3", {"rope_scaling": _YARN}, "623aeec341154fda", "7b61e4be4897ff07"),
    ("gemma4_text", _GEMMA4, "eacdb312e20ba7ec", "68796a0b7af77fea"),
]


def hashed(name, shape):
    """No library's generator has a say, and every value is exact in bfloat16."""
    steps = (hashes(name, math.prod(shape)) % 33).astype(np.float32) - 16
    centre = len(shape) == 1 and not name.endswith("bias")
    return torch.from_numpy(steps / 128 + centre).reshape(shape).bfloat16()


@pytest.mark.parametrize(("family", "options", "fingerprint", "bits"), PINS, ids=[pin[0] for pin in PINS])
def test_a_tiny_model_keeps_its_fingerprint_and_bits(tmp_path, family, options, fingerprint, bits):
    config, wanted = {"model_type": family} | _SIZES | options, Tensors()
    build(read_family(config), wanted)
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(
        {name: hashed(name, shape) for name, shape in wanted.taken.items()}, tmp_path / "model.safetensors"
    )
    worker = make_worker(tmp_path)
    reply = ask(worker, (hashes("prompt", 150) % 301).tolist(), 8, seed=1, logprobs=1, prompt_logprobs=1)
    logprobs = [float(scores.logprob).hex() for scores in reply.prompt_scores + reply.scores]
    assert len(set(logprobs)) > 150
    assert (worker.ready.fingerprint, digest([reply.tokens, logprobs])) == (fingerprint, bits)


def test_a_default_that_is_spelled_out_changes_no_fingerprint():
    def with_rope(**options):
        decoder = read_family({"model_type": "olmo3", "rope_scaling": _YARN | options} | _SIZES)
        return fingerprint_of("", decoder, Tensors())

    assert with_rope() == with_rope(beta_fast=32, beta_slow=1.0) != with_rope(beta_fast=16)
