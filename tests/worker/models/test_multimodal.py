"""A multimodal checkpoint, as transformers saves it, serves its text model."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from logitline.core.tokenizer import load_tokenizer
from logitline_protocol.engine import LoadError
from logitline_worker.checkpoint.checkpoint import Checkpoint
from logitline_worker.models.registry import read_family
from tests.support.oracle import graph_logprobs, load_oracle, oracle_logprobs
from tests.support.tiny_model import CHAT_TEMPLATE, VOCABULARY, tiny_config, write_tiny_model
from tests.support.worker import ask, make_worker

_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 96}
_SECTIONS = {"rope_parameters": {"mrope_section": [1, 1, 0], "mrope_interleaved": True, "rope_theta": 1e5}}
MODELS = {
    "gemma3": (_VISION | {"image_size": 28, "patch_size": 14}, {}),
    "gemma4": (_VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}, {}),
    "qwen3_5": (_QWEN_VISION, _SECTIONS),
    "qwen3_5_moe": (_QWEN_VISION, _SECTIONS),
}
IDS = random.Random(0).choices(range(VOCABULARY), k=60)


def save_multimodal(folder, kind, *, tied=True):
    vision, options = MODELS[kind]
    text = tiny_config(f"{kind}_text", pad_token_id=0, tie_word_embeddings=tied, **options)
    config = AutoConfig.for_model(kind, text_config=text, vision_config=vision, tie_word_embeddings=tied)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config)
        for tensor in model.state_dict().values():
            tensor += torch.randn_like(tensor) * 0.1
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("kind", MODELS)
def test_the_text_model_agrees_with_the_whole(tmp_path, kind, tied):
    model = save_multimodal(tmp_path, kind, tied=tied)
    assert any("vis" in name for name in load_file(model / "model.safetensors"))
    expected = oracle_logprobs(load_oracle(model, AutoModelForImageTextToText), IDS)
    assert (graph_logprobs(model, IDS) - expected).abs().max() < 5e-5


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model.", "language_model."])
def test_a_text_model_in_a_wrapper_is_the_same_model(tmp_path, prefix):
    plain, wrapped = (write_tiny_model(tmp_path / name, "gemma3_text") for name in ("plain", "wrapped"))
    tensors = load_file(plain / "model.safetensors")
    tensors = {prefix + name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    save_file(tensors | {"vision_tower.head.weight": torch.ones(2)}, wrapped / "model.safetensors")
    config = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"]}
    (wrapped / "config.json").write_text(json.dumps(config | {"text_config": tiny_config("gemma3_text")}))
    first, second = make_worker(plain), make_worker(wrapped)
    assert first.ready.fingerprint == second.ready.fingerprint
    before = ask(first, IDS, 3, logprobs=1)
    first.load(str(wrapped), "wrapped")
    assert ask(first, IDS, 3, logprobs=1) == ask(second, IDS, 3, logprobs=1) == before


@pytest.mark.parametrize(
    ("outer", "inner", "tied"),
    [(True, None, True), (None, True, True), (False, True, True), (None, None, False)],
)
def test_either_level_may_tie_the_head(outer, inner, tied):
    def declared(value):
        return {} if value is None else {"tie_word_embeddings": value}

    text = tiny_config("qwen3_5_text") | declared(inner)
    decoder = read_family({"model_type": "qwen3_5", "text_config": text} | declared(outer))
    assert decoder.tie_word_embeddings is tied


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "paligemma"}, "paligemma"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"text_config": tiny_config("llama")}, "llama"),
        ({"text_config": [1]}, "text_config"),
    ],
)
def test_a_wrapper_that_changes_the_maths_is_refused(changes, named):
    with pytest.raises(LoadError, match=named):
        read_family({"model_type": "gemma3", "text_config": tiny_config("gemma3_text")} | changes)


@pytest.mark.parametrize(("sized", "size"), [({"vocab_size": 320}, 320), ({}, 262208)])
def test_the_router_and_the_worker_find_the_size_the_end_ids_and_the_template(tmp_path, sized, size):
    model = write_tiny_model(tmp_path)
    config = {"model_type": "gemma3", "eos_token_id": [7], "text_config": {"eos_token_id": 9} | sized}
    (model / "config.json").write_text(json.dumps(config))
    settings = json.loads((model / "tokenizer_config.json").read_text()) | {"chat_template": None}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    (model / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    router, worker = load_tokenizer(str(model)), Checkpoint(str(model), print)
    assert router.model_vocab == read_family(worker.config).vocab_size == size
    assert sorted(router.end_ids) == worker.end_ids == [0, 7, 9]
    assert router.render_chat([{"role": "user", "content": "hi"}]).startswith("<|start|>user\nhi<|end|>")
