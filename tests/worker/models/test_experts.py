"""The layouts in which experts are saved, and the options of the families that have them."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from logitline_protocol.engine import LoadError
from logitline_worker.backends.reference import evaluate
from logitline_worker.checkpoint.checkpoint import Checkpoint
from logitline_worker.models.registry import build, read_family
from tests.support.tiny_model import tiny_config, write_tiny_model
from tests.support.worker import ask, make_worker

IDS = list(range(3, 63))
MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}


def our_logits(folder):
    checkpoint = Checkpoint(str(folder), print)
    decoder = read_family(checkpoint.config)
    with checkpoint.tensors(decoder.tensor_name) as weights:
        return decoder.describe(), evaluate(build(decoder, weights), IDS)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", {"sliding_window": None}),
        ("qwen3_moe", {"norm_topk_prob": False, "decoder_sparse_step": 3, "use_sliding_window": True}),
        ("granitemoe", {"tie_word_embeddings": True}),
        ("gpt_oss", {"swiglu_limit": 7.0, "num_experts_per_tok": 4}),
        ("qwen3_5_text", {"attention_bias": True, "linear_num_value_heads": 2}),
        ("qwen3_5_moe_text", {}),
    ],
)
def test_both_of_transformers_ways_to_save_give_its_logits(tmp_path, family, options):
    folder = write_tiny_model(tmp_path / "ours", family, dtype=torch.float32, **options)
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float64, experts_implementation="eager", attn_implementation="eager"
    )
    with torch.no_grad():
        expected = model(torch.tensor([IDS])).logits[0].double()
    description, logits = our_logits(folder)
    torch.testing.assert_close(logits, expected, atol=5e-5, rtol=0)
    for original in True, False:
        model.float().save_pretrained(tmp_path / str(original), save_original_format=original)
        found = our_logits(tmp_path / str(original))
        assert found[0] == description
        assert torch.equal(found[1], logits)


def test_mxfp4_gives_the_bits_of_the_weights_that_transformers_unpacks(tmp_path):
    packed = write_tiny_model(tmp_path / "packed", "gpt_oss", **MXFP4)
    tensors = load_file(packed / "model.safetensors")
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        tensors[name] = convert_moe_packed_tensors(
            tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
        )
    plain = write_tiny_model(tmp_path / "plain", "gpt_oss")
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, plain / "model.safetensors")
    replies = [ask(make_worker(folder), IDS, 9, logprobs=3, prompt_logprobs=3) for folder in (packed, plain)]
    assert replies[0] == replies[1]
    assert len(replies[0].scores) == 9


@pytest.mark.parametrize(
    ("family", "options", "named"),
    [
        ("gpt_oss", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("mixtral", MXFP4, "quantization_config"),
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok"),
        ("qwen3_5_text", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3_5_text", {"linear_key_head_dim": 24}, "linear_key_head_dim"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, family, options, named):
    (tmp_path / "config.json").write_text(json.dumps(tiny_config(family, **options)))
    with pytest.raises(LoadError, match=named):
        make_worker(tmp_path)


def test_building_a_graph_does_not_import_torchs_compiler():
    program = (
        "import sys; from tests.support.tiny_model import *\n"
        "for name in FAMILY_NAMES: build(read_family(tiny_config(name)), Tensors())\n"
        "print({'torch._dynamo', 'sympy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
