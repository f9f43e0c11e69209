"""Adapters mean what they do in PEFT, and those that would not are refused."""

import random
import re

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText
from transformers.pytorch_utils import Conv1D

from logitline_protocol.engine import LoadError
from logitline_worker.checkpoint.adapter_config import AdapterConfig
from tests.support.adapters import attach, train_at_random, write_adapter
from tests.support.oracle import assert_close_to, load_oracle, oracle_logprobs
from tests.support.tiny_model import FAMILY_NAMES, VOCABULARY, write_tiny_model
from tests.support.worker import ask, make_worker
from tests.worker.models.test_multimodal import save_multimodal

TOLERANCE = 2e-4
PROMPT = random.Random(0).choices(range(VOCABULARY), k=70)
ROUTERS_AND_EXPERTS = r"\.((gate|router)\.weight|experts\.(gate_up|down)_proj)$"
WEIGHTS = "adapter_model.safetensors"
QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"


def assert_agrees(worker, trained, folder):
    trained.save_pretrained(folder)
    options = {"seed": 5, "logprobs": 5, "prompt_logprobs": 5}
    reply = ask(worker, PROMPT, 6, adapter=attach(worker, folder), **options)
    assert_close_to(trained, PROMPT, reply, TOLERANCE)
    with trained.disable_adapter():
        plain = oracle_logprobs(trained, PROMPT)
    assert (plain - oracle_logprobs(trained, PROMPT)).abs().max() > 0.05


@pytest.mark.filterwarnings("ignore:.*_pattern keys did not match")
@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_every_linear_layer_of_every_family_agrees_with_peft(tmp_path, family):
    model = write_tiny_model(tmp_path / "base", family)
    oracle = load_oracle(model)
    linear = [name for name, module in oracle.named_modules() if isinstance(module, torch.nn.Linear | Conv1D)]
    bare = [name for name, _ in oracle.named_parameters() if re.search(ROUTERS_AND_EXPERTS, name)]
    config = LoraConfig(
        r=5,
        lora_alpha=7,
        target_modules="|".join(name for name in linear if "." in name),
        target_parameters=[name for name in bare if name.removesuffix(".weight") not in linear] or None,
        use_rslora=len(family) % 2 == 0,
        rank_pattern={"k_proj|in_proj_a|c_attn": 19, r"1\.mlp\.\w+": 2},
        alpha_pattern={"o_proj|dense|experts.down_proj|gate.weight": 2.5},
        fan_in_fan_out=family == "gpt2",
    )
    assert_agrees(make_worker(model), train_at_random(get_peft_model(oracle, config)), tmp_path / "adapter")


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {"r": 16, "target_modules": "all-linear"}),
        (torch.float16, {"r": 1, "target_modules": ["q_proj", "v_proj"]}),
        (torch.bfloat16, {"r": 130, "target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]}),
    ],
)
def test_any_rank_type_and_choice_of_layers_agrees(worker, tiny, tmp_path, dtype, options):
    trained = train_at_random(get_peft_model(load_oracle(tiny), LoraConfig(**options)), dtype)
    assert_agrees(worker, trained, tmp_path)


def test_an_adapter_of_a_multimodal_model_gives_its_text_part(tmp_path):
    model = save_multimodal(tmp_path / "base", "gemma3")
    whole = load_oracle(model, AutoModelForImageTextToText)
    trained = train_at_random(get_peft_model(whole, LoraConfig(target_modules=["q_proj", "down_proj"])))
    assert_agrees(make_worker(model), trained, tmp_path / "adapter")
    assert any("vision" in name for name in load_file(tmp_path / "adapter" / WEIGHTS))


def test_experts_with_tensors_of_their_own_equal_the_stacked_form(tmp_path):
    """The first is how PEFT saved them before transformers 5, here with Mixtral's names."""
    model = write_tiny_model(tmp_path, "mixtral")
    apart, stacked = (write_adapter(tmp_path / name, model, only="experts.*down") for name in "ab")
    rewrite(apart, lambda tensors: {name.replace("down_proj", "w2"): each for name, each in tensors.items()})

    def stack(tensors):
        for first in [name for name in tensors if ".experts.0." in name]:
            each = [tensors.pop(first.replace("experts.0", f"experts.{n}")) for n in range(5)]
            whole = torch.cat(each) if "lora_A" in first else torch.stack(each, -1).flatten(1)
            tensors[first.replace("block_sparse_moe.experts.0.down_proj", "mlp.experts")] = whole
        return tensors

    worker = make_worker(model)
    assert attach(worker, apart) == worker.read_adapter(str(rewrite(stacked, stack))).digest
    with pytest.raises(LoadError, match="does not fit 3 experts"):
        make_worker(write_tiny_model(tmp_path, "mixtral", num_experts=3)).read_adapter(str(stacked))


def rewrite(folder, change):
    save_file(change({n: t.clone() for n, t in load_file(folder / WEIGHTS).items()}), folder / WEIGHTS)
    return folder


def test_the_digest_covers_the_bits_and_nothing_else(worker, tiny, tmp_path):
    def digest(change=dict, **options):
        folder = rewrite(write_adapter(tmp_path, tiny, dtype=torch.bfloat16, **options), change)
        return worker.read_adapter(str(folder)).digest

    usual = digest()
    assert usual == digest(lambda tensors: {name: each.float() for name, each in tensors.items()})
    assert usual == digest(lambda tensors: {name.split(".", 2)[2]: each for name, each in tensors.items()})
    assert usual == digest(lora_dropout=0.1, base_model_name_or_path="other/name", a_later_option=None)
    assert usual == digest(use_rslora=True, lora_alpha=2)
    torch.save(load_file(tmp_path / WEIGHTS), tmp_path / "adapter_model.bin")
    (tmp_path / WEIGHTS).unlink()
    assert usual == worker.read_adapter(str(tmp_path)).digest

    others = [{"seed": 1}, {"lora_alpha": 5}, {"alpha_pattern": {"v_proj": 5}}, {"use_rslora": True}]
    others += [{"only": "k_proj"}, {"only": "v_proj"}]  # which have the same values
    assert len({usual, *(digest(**options) for options in others)}) == len(others) + 1


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"use_dora": True}, "use_dora.*DoRA"),
        ({"bias": "lora_only"}, "trained biases"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"alora_invocation_tokens": [0]}, "aLoRA"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"use_a_later_variant": True}, "use_a_later_variant"),
        ({"feedforward_modules": ["up_proj"], "peft_type": "IA3"}, "IA3"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"r": 8}, "the rank 8"),
        ({"r": 0}, r"\$\.r"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"lora_alpha": 1e300}, "lora_alpha"),
        ({"rank_pattern": {"(": 4}}, "pattern"),
    ],
)
def test_a_config_that_is_not_plain_lora_is_refused_by_name(worker, tiny, tmp_path, options, named):
    with pytest.raises(LoadError, match=named):
        worker.read_adapter(str(write_adapter(tmp_path, tiny, **options)))


@pytest.mark.parametrize(
    ("name", "tensor", "named"),
    [
        (f"{QUERIES}.lora_magnitude_vector", torch.ones(96), "lora_magnitude_vector"),
        (f"{QUERIES}.base_layer.bias", torch.ones(96), "base_layer.bias"),
        ("base_model.model.lm_head.lora_A.weight", torch.ones(4, 96), "the head"),
        ("base_model.model.model.embed_tokens.lora_embedding_A", torch.ones(4, VOCABULARY), "the embedding"),
        (f"{QUERIES}.lora_A.weight", torch.full((4, 96), torch.inf), "NaN or infinity"),
        (f"{QUERIES}.lora_A.weight", torch.ones(4, 96, dtype=torch.int8), "int8"),
        (f"{QUERIES}.lora_A.weight", torch.ones(0), "not a matrix"),
        (f"{QUERIES}.lora_B.weight", None, "lacks .*lora_B"),
    ],
)
def test_a_tensor_that_is_not_plain_lora_is_refused_by_name(worker, tiny, tmp_path, name, tensor, named):
    def change(tensors):
        return {key: each for key, each in (tensors | {name: tensor}).items() if each is not None}

    with pytest.raises(LoadError, match=named):
        worker.read_adapter(str(rewrite(write_adapter(tmp_path, tiny), change)))


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"hidden_size": 80}, "80 outputs"),
        ({"num_hidden_layers": 3}, "no linear layer 'model.layers.2"),
        ({"num_hidden_layers": 1}, "lacks model.layers.1"),
        ({"family": "gpt2"}, "no linear layer 'h.0"),
    ],
)
def test_an_adapter_for_another_model_is_refused(worker, tmp_path, other, named):
    adapter = write_adapter(
        tmp_path / "adapter", write_tiny_model(tmp_path, **other), target_modules=["q_proj"]
    )
    with pytest.raises(LoadError, match=f"for another model.*{named}"):
        worker.read_adapter(str(adapter))


@pytest.mark.parametrize(
    ("trained", "served", "is_another"),
    [
        ("org/Model-1B", "org/Model-1B-Instruct", True),
        ("org/Model-1B", "other/Tuned-Model-1B", True),
        ("org/Model-1B", "org/Model-1B@main", False),
        ("mirror/Meta-model-1b-bnb-4bit", "org/Model-1B", False),
        ("/scratch/anything", "org/Model-1B", False),
        ("org/Model-1B", "/scratch/anything", False),
        ("runs/here", "org/Model-1B", False),
        (None, "org/Model-1B", False),
        ("org/Model-1B", "runs/small.gguf", False),
    ],
)
def test_only_two_names_on_the_hub_tell_models_apart(tmp_path, monkeypatch, trained, served, is_another):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/here").mkdir(parents=True)
    (tmp_path / "runs/small.gguf").touch()
    assert AdapterConfig(base_model_name_or_path=trained).is_for_another(served) is is_another


def test_files_that_are_cut_off_or_absent_are_refused(worker, tiny, tmp_path):
    write_adapter(tmp_path, tiny)
    for file in tmp_path / WEIGHTS, tmp_path / "adapter_config.json":
        file.write_bytes(file.read_bytes()[:-9])
        with pytest.raises(LoadError, match=f"{file.name} cannot be read"):
            worker.read_adapter(str(tmp_path))
        file.unlink()
        with pytest.raises(LoadError, match=f"has no {file.name}"):
            worker.read_adapter(str(tmp_path))
