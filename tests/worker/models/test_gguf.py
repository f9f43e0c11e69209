"""A GGUF file is the model that it was converted from, or is refused by name."""

import random
import re

import gguf
import numpy as np
import pytest
import torch

from logitline_protocol.engine import LoadError
from logitline_worker.checkpoint.checkpoint import Checkpoint
from logitline_worker.graph.ops import Embed, Experts, Linear
from logitline_worker.graph.quantized import KINDS
from logitline_worker.models.fingerprint import fingerprint
from logitline_worker.models.registry import build, read_family
from tests.support.adapters import attach, linear_layers, write_adapter
from tests.support.gguf_files import Type, convert, random_blocks, write_gguf, write_source, write_tiny_gguf
from tests.support.oracle import graph_logprobs
from tests.support.tiny_model import FAMILY_NAMES
from tests.support.worker import ask, make_worker

IDS = list(range(5, 300, 5))  # longer than the windows
TOLERANCE = 2e-5  # a file has the rates of decay, and the factors of rope and norms, rounded to float32
DOWN = "blk.1.ffn_down.weight"


def loaded(model):
    """Its graph and its fingerprint, once every weight has been read."""
    checkpoint = Checkpoint(str(model), print)
    decoder = read_family(checkpoint.config)
    with checkpoint.tensors(decoder.tensor_name) as weights:
        graph = build(decoder, weights)
        for weight in graph.weights:
            weight.read()
        return graph, fingerprint("", decoder, weights)


def large_weights(graph):
    """All matrices but the few rows of routers and of Gated DeltaNet's gates."""
    ops = [node.op for node in graph.nodes]
    tables = [op.table for op in ops if isinstance(op, Embed)]
    matrices = [op.weight for op in ops if isinstance(op, Linear) and op.width >= 16]
    return tables + matrices + [each for op in ops if isinstance(op, Experts) for each in (op.up, op.down)]


def assert_same_model(one, other, context=None):
    difference = graph_logprobs(one, IDS, context) - graph_logprobs(other, IDS, context)
    assert difference.abs().max() < TOLERANCE


def assert_refused(file, words):
    with pytest.raises(LoadError, match=words) as refusal:
        loaded(file)
    assert "\n" not in str(refusal.value)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Metadata and tensors, with rows long enough for every type in `DOWN`."""
    return convert(write_source(tmp_path_factory.mktemp("llama"), "llama", intermediate_size=256))


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_every_family_is_the_model_that_it_was_converted_from_and_stays_quantized(tmp_path, family):
    file = write_tiny_gguf(tmp_path, family)
    assert_same_model(file, tmp_path)
    assert linear_layers(file) == linear_layers(tmp_path)  # so the same adapters fit
    for weight in large_weights(loaded(file)[0]):
        assert weight.is_quantized
        assert torch.cat([part.dense() for part in weight.quantized()]).equal(weight.read())


@pytest.mark.parametrize("context", [None, 512])
def test_longrope_has_both_of_its_lists(tmp_path, context):
    factors = {"short_factor": [1.0, 1.5, 2.0, 2.5, 3.0, 3.5], "long_factor": [2.0, 3.0, 5.0, 7.0, 8.0, 9.0]}
    options = {"rope_scaling": {"type": "longrope"} | factors, "original_max_position_embeddings": 64}
    assert_same_model(write_tiny_gguf(tmp_path, "phi3", **options), tmp_path, context)


@pytest.mark.parametrize(
    ("family", "options"),
    [("gemma4_text", {"hidden_size_per_layer_input": 16}), ("qwen3_5_text", {"linear_value_head_dim": 16})],
)
def test_columns_that_are_not_whole_blocks_keep_their_values(tmp_path, family, options):
    layers = {"num_hidden_layers": 4, "layer_types": None, "num_kv_shared_layers": 0}
    assert_same_model(write_tiny_gguf(tmp_path, family, **layers | options), tmp_path)


def test_fused_projections_are_taken_apart_and_further_layers_are_idle(tmp_path):
    metadata, tensors = convert(write_source(tmp_path, "qwen3_5_text"))
    fused = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
    for layer, wholes in enumerate([fused, {"attn_qkv": ("attn_q", "attn_k", "attn_v")}]):
        for whole, parts in wholes.items():
            rows = [tensors.pop(f"blk.{layer}.{part}.weight") for part in parts]
            tensors[f"blk.{layer}.{whole}.weight"] = np.concatenate(rows)
    tensors["blk.4.nextn.enorm.weight"] = tensors["output_norm.weight"]
    metadata |= {"qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1}
    metadata["qwen35.attention.recurrent_layers"].append(False)
    assert_same_model(write_gguf(tmp_path / "fused.gguf", metadata, tensors, "Q8_0"), tmp_path)


def test_the_halves_of_experts_may_differ_in_type(tmp_path):
    metadata, tensors = convert(write_source(tmp_path, "mixtral"))
    tensors["blk.0.ffn_up_exps.weight"] = "F16", tensors["blk.0.ffn_up_exps.weight"].astype(np.float16)
    assert_same_model(write_gguf(tmp_path / "mixed.gguf", metadata, tensors, "Q8_0"), tmp_path)


@pytest.mark.parametrize("kind", [*KINDS, "F32", "F16", "BF16"])
def test_every_type_keeps_the_files_values_and_refuses_what_is_not_finite(tmp_path, llama, kind):
    metadata, tensors = llama
    generator = np.random.default_rng(0)
    if kind in KINDS:
        data = random_blocks(kind, tensors[DOWN].shape, generator)
    else:
        data = gguf.quantize(generator.standard_normal(tensors[DOWN].shape, np.float32), Type[kind])
    file = write_gguf(tmp_path / "one.gguf", metadata, tensors | {DOWN: (kind, data)})
    weight = large_weights(loaded(file)[0])[-2]
    assert np.array_equal(weight.read().float(), gguf.dequantize(data, Type[kind]))
    assert weight.is_quantized == Checkpoint(str(file), print).is_quantized == (kind in KINDS)

    data.view(np.uint8)[-1, -gguf.GGML_QUANT_SIZES[Type[kind]][1] :] = 255
    assert_refused(write_gguf(file, metadata, tensors | {DOWN: (kind, data)}), f"{DOWN} .*NaN or infinity")


def test_the_fingerprint_covers_tensors_and_maths_but_not_the_layout(tmp_path, llama):
    metadata, tensors = llama
    files = [
        (metadata, tensors, "Q8_0"),
        (metadata, tensors, "Q4_0"),
        (metadata, tensors | {DOWN: tensors[DOWN][::-1].copy()}, "Q8_0"),
        (metadata, tensors | {"rope_freqs.weight": tensors["rope_freqs.weight"] * 2}, "Q8_0"),
        (metadata | {"llama.attention.layer_norm_rms_epsilon": 1e-4}, tensors, "Q8_0"),
    ]
    found = [loaded(write_gguf(tmp_path / "whole.gguf", *each))[1] for each in files]
    assert len(set(found)) == len(files)
    backwards = dict(reversed(tensors.items()))
    write_gguf(tmp_path / "a.gguf", metadata | {"general.name": "a"}, backwards, "Q8_0", split_max_tensors=8)
    assert loaded(tmp_path / "a-00002-of-00003.gguf")[1] == found[0]


def test_a_split_file_needs_all_its_parts(tmp_path, llama):
    write_gguf(tmp_path / "a.gguf", *llama, split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    third.replace(second)
    assert_refused(first, f"lacks its part {third.name}")
    third.write_bytes(second.read_bytes())
    assert_refused(first, f"{second.name} is not the part")
    assert_refused(first.rename(tmp_path / "alone.gguf"), "one of 3 parts")


@pytest.mark.parametrize(
    ("keys", "changed", "words"),
    [
        (
            {"general.architecture": "mamba", "mamba.block_count": 2},
            {},
            "architecture 'mamba' .* not supported",
        ),
        ({"general.type": "adapter"}, {}, "holds no model: .*'adapter'"),
        ({"llama.attention.max_alibi_bias": 8.0}, {}, "sets llama.attention.max_alibi_bias to 8.0"),
        ({"llama.attention.causal": False}, {}, "sets llama.attention.causal to False"),
        ({"llama.rope.scaling.type": "ntk"}, {}, "rope.scaling.type that is not implemented, 'ntk'"),
        ({"llama.attention.head_count_kv": [2, 1]}, {}, "head_count_kv that differs by layer"),
        ({"llama.attention.value_length": 32}, {}, "value_length that is not that of the keys"),
        ({"llama.context_length": "long"}, {}, "llama.context_length that cannot be used"),
        ({"llama.context_length": None}, {}, "lacks llama.context_length"),
        ({"llama.feed_forward_length": 64}, {}, r"ffn_gate.weight as \[256, 96\]; .* needs \[64, 96\]"),
        ({}, {DOWN: None}, f"has no tensor {DOWN}"),
        ({}, {"blk.0.ffn_up.scale": np.ones(1, np.float32)}, "does not use: blk.0.ffn_up.scale"),
        ({}, {DOWN: ("Q2_K", np.zeros((96, 84), np.uint8))}, f"{DOWN} in the type Q2_K"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, llama, keys, changed, words):
    metadata, tensors = (
        {name: value for name, value in (usual | own).items() if value is not None}
        for usual, own in zip(llama, (keys, changed), strict=True)
    )
    assert_refused(write_gguf(tmp_path / "odd.gguf", metadata, tensors), words)


def test_a_file_that_is_cut_off_anywhere_is_refused(tmp_path, llama):
    file = write_gguf(tmp_path / "cut.gguf", *llama, "Q8_0")
    whole = file.read_bytes()
    for size in (4, 23, *range(100, 9000, 700), len(whole) // 2, len(whole) - 40):
        file.write_bytes(whole[:size])
        assert_refused(file, "cut.gguf is cut off")
    file.write_bytes(whole[:24] + bytes(len(whole)))
    assert_refused(file, "cut.gguf is damaged")
    file.write_bytes(b"<html>")
    assert_refused(file, "nor a GGUF file")


def test_a_damaged_header_raises_nothing_but_a_refusal(tmp_path, llama):
    file, generator, refused = write_gguf(tmp_path / "a.gguf", *llama, "Q8_0"), random.Random(0), 0
    whole = file.read_bytes()
    names = list(re.finditer(rb"(llama|general|tokenizer)\.[a-z_.]+|\.weight", whole[:20000]))
    for _ in range(150):
        place = generator.choice(names).end() + generator.randrange(24)
        file.write_bytes(whole[:place] + bytes([generator.choice([0, 1, 9, 255])]) + whole[place + 1 :])
        try:
            loaded(file)
        except LoadError:
            refused += 1
    assert refused > 75


def test_a_file_that_is_rewritten_while_it_is_read_is_refused(tmp_path, llama):
    checkpoint = Checkpoint(str(write_gguf(tmp_path / "a.gguf", *llama)), print)
    with pytest.raises(LoadError, match="rewritten"), checkpoint.tensors(str):
        write_gguf(tmp_path / "a.gguf", *llama, "Q8_0")


def test_an_adapter_gives_the_bits_that_it_does_on_the_source(tmp_path):
    file = write_tiny_gguf(tmp_path, rope_scaling=None)
    adapter = write_adapter(tmp_path / "adapter", tmp_path)
    replies = []
    for worker in make_worker(file), make_worker(tmp_path):
        for options in {}, {"adapter": attach(worker, adapter)}:
            replies.append(ask(worker, IDS, 4, seed=1, logprobs=2, **options))
    assert replies[:2] == replies[2:]
    assert replies[0] != replies[1]
