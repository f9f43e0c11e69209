import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from logitline_protocol.engine import LoadError
from logitline_worker.checkpoint.checkpoint import Checkpoint
from tests.support.tiny_model import write_tiny_model
from tests.support.worker import ask, make_worker


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"model_type": "falcon", "architectures": ["FalconForCausalLM"]}, "FalconForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}, "dynamic"),
        ({"rope_scaling": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"head_dim": 24}, "head_size"),
        ({"num_attention_heads": 0, "num_key_value_heads": None}, "num_attention_heads"),
        ({"rope_theta": -1.0}, "rope_theta"),
        ({"eos_token_id": [2, "</s>"]}, "eos_token_id"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name_from_the_config_alone(tiny, tmp_path, options, named):
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((tiny / "config.json").read_text()) | options)
    )
    with pytest.raises(LoadError, match=named):
        make_worker(tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        ("model.norm.weight", None, "no tensor model.norm.weight"),
        ("model.norm.weight", torch.ones(5), r"needs \[96\]"),
        ("model.norm.weight", torch.ones(96, dtype=torch.int8), "int8"),
        ("model.norm.weight", torch.ones(96).index_fill(0, torch.tensor(50), torch.nan), "NaN"),
        ("model.layers.0.adapter.weight", torch.ones(5), "does not use: model.layers.0.adapter"),
        ("lm_head.lora_A.weight", torch.ones(4, 96), "does not use: lm_head.lora_A"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, name, tensor, words):
    file = write_tiny_model(tmp_path) / "model.safetensors"
    tensors = {key: value.clone() for key, value in load_file(file).items()} | {name: tensor}
    save_file({key: value for key, value in tensors.items() if value is not None}, file)
    with pytest.raises(LoadError, match=words):
        make_worker(tmp_path)


def test_a_config_saved_on_windows_gives_the_same_model(tiny, tmp_path):
    config = write_tiny_model(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()), indent=2), "utf-8-sig", newline="\r\n")
    assert make_worker(tmp_path).ready.fingerprint == make_worker(tiny).ready.fingerprint


def test_the_fingerprint_covers_the_config(tiny, tmp_path):
    other = write_tiny_model(tmp_path, rms_norm_eps=1e-6)
    assert make_worker(other).ready.fingerprint != make_worker(tiny).ready.fingerprint


def test_a_tied_checkpoint_may_keep_only_its_head(tiny, tmp_path):
    file = write_tiny_model(tmp_path) / "model.safetensors"
    tensors = {key: value.clone() for key, value in load_file(file).items()}
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, file)
    assert ask(make_worker(tmp_path), [1], 5, logprobs=1) == ask(make_worker(tiny), [1], 5, logprobs=1)


@pytest.mark.parametrize(("whole", "words"), [(False, "cannot be read"), (True, "rewritten while")])
def test_weights_that_are_rewritten_during_a_load_are_a_load_error(tmp_path, whole, words):
    checkpoint = Checkpoint(str(write_tiny_model(tmp_path)), print)
    with pytest.raises(LoadError, match=words), checkpoint.tensors(str) as weights:
        norm = weights.take("model.norm.weight", 96)
        write_tiny_model(tmp_path, seed=1) if whole else (tmp_path / "model.safetensors").write_bytes(b"")
        norm.read()


@pytest.fixture
def offline_hub(tmp_path, monkeypatch):
    """A cache as `hf download` leaves it, with no record of the files that the model does not have."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--team--sharded", "a" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    return write_tiny_model(repository / "snapshots" / commit, shards=3)


def test_a_downloaded_sharded_model_loads_offline(offline_hub, tiny):
    assert make_worker("team/sharded").ready.fingerprint == make_worker(tiny).ready.fingerprint


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("team/sharded", "lacks a shard .* hub cannot be reached"),
        ("team/other", "config.json cannot be downloaded"),
        ("/no/such/folder", "neither a folder nor a model"),
        ("x" * 300, "neither a folder nor a model"),
    ],
    ids=["incomplete", "not downloaded", "no folder", "too long"],
)
def test_a_model_that_is_not_there_is_a_load_error(offline_hub, name, words):
    (offline_hub / "model-1.safetensors").unlink()
    with pytest.raises(LoadError, match=words):
        make_worker(name)
