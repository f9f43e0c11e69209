"""What is particular to the dense families, beside their agreement with transformers."""

from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file

from logitline_protocol.engine import LoadError
from logitline_worker.backends.passes import split
from logitline_worker.backends.reference import evaluate
from logitline_worker.checkpoint.tensors import Saved, Tensors
from logitline_worker.models.registry import build, read_family
from tests.support.oracle import graph_logprobs
from tests.support.tiny_model import tiny_config, write_tiny_model
from tests.worker.models.variants import FULL, LONGROPE, SLIDING


def graph_of(family, **options):
    return build(read_family(tiny_config(family, **options)), Tensors())


@pytest.mark.parametrize(
    ("family", "options", "named"),
    [
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {FULL: {"rope_theta": 5}}}, "by layer type"),
        ("llama", {"rope_scaling": {"rope_type": "yarn"}, "rope_theta": 1}, "rope parameters"),
        ("llama", {"rope_scaling": {"rope_type": "yarn", "beta_fast": -1}}, "rope parameters"),
        ("llama", {"per_layer_config": {"0": {"intermediate_size": 16}}}, "per_layer_config"),
        ("gpt_neox", {"rotary_pct": 2}, "partial_rotary_factor"),
        ("gpt_neox", {"rotary_pct": 0.001}, "rope parameters"),
        ("phi3", {"rope_scaling": LONGROPE | {"short_factor": [1.0]}}, "6 values in short_factor"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma2", {"hidden_activation": "relu"}, "hidden_activation"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"layer_types": ["chunked_attention"] * 4}, "layer_types"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"per_layer_config": {"0": {"skip": ["mlp"]}}}, "skip"),
        ("gemma4_text", {"per_layer_config": {"last": {}}}, "per_layer_config"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4_text", {"num_global_key_value_heads": 4}, "num_key_value_heads"),
        ("gemma4_text", {"vocab_size_per_layer_input": 300}, "vocab_size_per_layer_input"),
        ("gemma4_text", {"top_k_experts": 6}, "top_k_experts"),
        ("olmo3", {"rope_parameters": {"rope_type": "yarn", "factor": 8}}, "by layer type"),
        ("olmo3", {"rope_parameters": {SLIDING: {"rope_type": "yarn", "truncate": False}}}, "truncate"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("granitemoehybrid", {"layer_types": ["attention", "mamba"]}, "Mamba"),
        ("granitemoehybrid", {"layer_types": None}, "Mamba"),
        ("granitemoehybrid", {"num_local_experts": 4}, "num_local_experts"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(family, options, named):
    with pytest.raises(LoadError, match=named):
        graph_of(family, **options)


@pytest.mark.parametrize(
    ("family", "renamed", "extra"),
    [
        ("gpt_neox", ("embed_out.", "lm_head."), "gpt_neox.layers.0.attention.masked_bias"),
        ("gpt_neox", ("gpt_neox.", ""), "layers.0.attention.bias"),
        ("gemma4_text", ("model.", ""), "layers.4.self_attn.k_proj.weight"),
    ],
)
def test_other_names_and_idle_tensors_give_the_same_model(tmp_path, family, renamed, extra):
    file, (old, new) = write_tiny_model(tmp_path, family) / "model.safetensors", renamed
    expected = graph_logprobs(tmp_path, [3, 4, 5])
    tensors = {
        new + name.removeprefix(old) if name.startswith(old) else name: tensor.clone()
        for name, tensor in load_file(file).items()
    }
    save_file(tensors | {extra: torch.ones(1)}, file)
    assert graph_logprobs(tmp_path, [3, 4, 5]).equal(expected)


def test_gemma4_stashes_nothing_for_its_inputs_and_keeps_no_keys_for_layers_that_borrow():
    layout = split(graph_of("gemma4_text", enable_moe_block=False), frees_windows=False).layout
    assert layout.stashed == (96, 6 * 32)  # the residual, and the queries of the last layer that stores
    assert [(state.heads, state.head_size) for state in layout.paged] == [(2, 16), (2, 16), (1, 32)]


def test_gemma4_reads_the_table_of_all_layers_inputs_once(tmp_path):
    saved, reads = load_file(write_tiny_model(tmp_path, "gemma4_text") / "model.safetensors"), Counter()

    def counted(name):
        return Saved(saved[name].dtype, lambda: reads.update([name]) or saved[name])

    weights = Tensors("tiny", {name: counted(name) for name in saved})
    graph = build(read_family(tiny_config("gemma4_text")), weights)
    for passes in 1, 2:  # the second finds that it was let go
        evaluate(graph, [1])
        assert reads["model.embed_tokens_per_layer.weight"] == passes
