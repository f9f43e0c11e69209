import json
import subprocess
import sys

import pytest
from tokenizers import processors

from logitline.config import DEFAULT_MODEL
from logitline.core.tokenizer import load_tokenizer
from logitline.errors import RequestError, StartupError
from tests.support.tokenizers import ids_of, sentencepiece_tokenizer

TEXTS = ["Hello, world!", "In 2024 it cost $1,234.50", " é🦊 日本語\n\n\tdef f(x):", "a<|endoftext|>b"]
TEMPLATE = "{{ raise_exception('no') if refuse }}{{ bos_token }}{{ messages[0].role }}:{{ tone }}"


@pytest.fixture
def folder(tmp_path):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.enable_truncation(2)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    files = {
        "config": {"eos_token_id": 5},
        "generation_config": {"eos_token_id": [4, 5]},
        "tokenizer_config": {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE},
    }
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    return tmp_path


def test_the_router_loads_neither_torch_nor_numba():
    script = f"""
import sys, logitline
import logitline.api, logitline.engine, logitline.processors
assert "transformers" not in sys.modules  # workers can start before that slow import
from logitline.core.tokenizer import load_tokenizer
load_tokenizer({DEFAULT_MODEL!r}).render_chat([{{"role": "user", "content": "a"}}])
assert not {{"torch", "numba"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("model", [DEFAULT_MODEL, "openai-community/gpt2"])
def test_ids_equal_those_of_autotokenizer(model):
    from transformers import AutoTokenizer

    ours, reference = load_tokenizer(model), AutoTokenizer.from_pretrained(model)
    assert [ours.encode(text, True) for text in TEXTS] == reference(TEXTS)["input_ids"]
    assert reference.eos_token_id in ours.end_ids


def test_a_folder_gives_its_bos_all_end_ids_and_no_truncation(folder):
    tokenizer = load_tokenizer(str(folder))
    assert tokenizer.end_ids == (4, 5, 2)
    assert tokenizer.encode("ab a b", True) == ids_of("<s>", "▁ab", "▁a", "▁", "b")
    assert tokenizer.encode("ab", False) == ids_of("▁ab")
    assert tokenizer.offsets("ab a b", True) == [0, 0, 2, 4, 5]
    (folder / "generation_config.json").unlink()
    assert load_tokenizer(str(folder)).end_ids == (5, 2)


def test_variables_reach_the_template_and_its_errors_are_the_requests(folder):
    tokenizer, messages = load_tokenizer(str(folder)), [{"role": "developer", "content": ""}]
    assert tokenizer.render_chat(messages, variables={"tone": "dry"}) == "<s>system:dry"
    with pytest.raises(RequestError, match="refused `messages`: no"):
        tokenizer.render_chat(messages, variables={"refuse": True})


def test_a_model_without_a_template_points_to_completions():
    with pytest.raises(RequestError, match="/v1/completions"):
        load_tokenizer("openai-community/gpt2").render_chat([{"role": "user", "content": "a"}])


@pytest.mark.parametrize("damage", ["tokenizer.json", "config.json", "generation_config.json"])
def test_a_broken_folder_is_one_line(folder, damage):
    (folder / damage).write_text("{")
    with pytest.raises(StartupError, match=rf"\Acannot load the tokenizer of {folder}: .+\Z"):
        load_tokenizer(str(folder))


def test_a_missing_folder_is_one_line(tmp_path):
    with pytest.raises(StartupError, match=r"no such folder\Z"):
        load_tokenizer(str(tmp_path / "missing"))


@pytest.mark.parametrize("processor", [None, processors.ByteLevel(), "its own"])
def test_add_bos_token_gives_one_bos(folder, processor):
    backend = sentencepiece_tokenizer()
    if processor != "its own":
        backend.post_processor = processor
    backend.save(str(folder / "tokenizer.json"))
    settings = {"add_bos_token": True, "bos_token": {"__type": "AddedToken", "content": "<s>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = load_tokenizer(str(folder))
    assert tokenizer.encode("ab a", True) == ids_of("<s>", "▁ab", "▁a")
    assert tokenizer.encode("ab a", False) == ids_of("▁ab", "▁a")
    assert tokenizer.offsets("ab a", True) == [0, 0, 2]
