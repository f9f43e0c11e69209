import json
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from logitline_protocol.engine import LoadError
from logitline_protocol.files import Files
from logitline_protocol.tokenizer_files import Unconvertible, end_ids, read_tokenizer
from tests.support.tokenizers import PIECES, sentencepiece_tokenizer

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]


def read(folder, **config):
    return read_tokenizer(Files(str(folder)), config)


def write(folder, **files):
    sentencepiece_tokenizer().save(str(folder / "tokenizer.json"))
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    "files",
    [
        {},
        {
            "tokenizer_config": {
                "pad_token": "<p>",
                "eos_token": "<e>",
                "image_token": "<i>",
                "bos_token": "a",
            }
        },
        {"tokenizer_config": {"eos_token": "</s>", "additional_special_tokens": ["<y>", "<x>", "<s>"]}},
        {"tokenizer_config": {"extra_special_tokens": {"tool_token": "<t>"}, "eos_token": None}},
        {
            "tokenizer_config": {
                "eos_token": "<e>",
                "added_tokens_decoder": {
                    "1000": {"content": "<e>", "special": False, "normalized": False},
                    "900": {"content": "word", "special": False, "lstrip": True},
                    "2": {"content": "</s>", "special": True, "rstrip": True, "normalized": False},
                },
            },
            "added_tokens": {"<ignored>": 265},
        },
        {
            "tokenizer_config": {"eos_token": "</s>"},
            "special_tokens_map": {"eos_token": {"content": "<e>", "lstrip": True}, "pad_token": "<p>"},
            "added_tokens": {"<p>": 266, "word": 265},
        },
        {"special_tokens_map": {"additional_special_tokens": ["<x>", "<y>"]}, "added_tokens": {"word": 265}},
    ],
)
def test_added_tokens_are_those_of_transformers(tmp_path, files):
    from transformers import PreTrainedTokenizerFast

    saved = read(write(tmp_path, **files))
    reference = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    ours, theirs = (
        json.loads(each.to_str())["added_tokens"]
        for each in (Tokenizer.from_buffer(saved.json), reference.backend_tokenizer)
    )
    assert ours == theirs
    assert (saved.named, saved.eos_id) == (reference.special_tokens_map, reference.eos_token_id)


@pytest.mark.parametrize("model", MODELS)
def test_a_tokenizer_that_was_saved_again_or_in_the_older_format_has_its_digest(model, tmp_path):
    from transformers import AutoTokenizer

    config = Files(model).config() | {"vocab_size": 60_000}
    digest, tokenizer = read(model, **config).digest, AutoTokenizer.from_pretrained(model)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(tmp_path / "padded")
    assert read(tmp_path / "padded", **config).digest == digest
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path / "grown")
    assert read(tmp_path / "grown", **config).digest != digest
    assert read(tmp_path / "grown", vocab_size=49_152).digest == read(model, vocab_size=49_152).digest

    for name in "vocab.json", "merges.txt", "tokenizer_config.json":
        shutil.copy(hf_hub_download(model, name), tmp_path)
    older, text = read(tmp_path, **config), "In 2024, a<|endoftext|> é🦊"
    assert (older.digest, older.eos_id) == (digest, tokenizer.eos_token_id)
    assert Tokenizer.from_buffer(older.json).encode(text).ids == tokenizer(text)["input_ids"]


def test_two_tokens_that_change_places_change_the_digest(tmp_path):
    before, file = read(write(tmp_path)).digest, tmp_path / "tokenizer.json"
    content = json.loads(file.read_text())
    content["model"]["vocab"] |= {"a": PIECES.index("b"), "b": PIECES.index("a")}
    file.write_text(json.dumps(content))
    assert read(tmp_path).digest != before


def test_end_ids_come_from_all_three_sources_within_the_size(tmp_path):
    generation = {"eos_token_id": [7, -1, 500, 5], "temperature": float("nan"), "pad_token_id": -1}
    write(tmp_path, tokenizer_config={"eos_token": "</s>"}, generation_config=generation)
    assert end_ids(Files(str(tmp_path)), {"eos_token_id": 5, "vocab_size": 265}, read(tmp_path)) == (7, 5, 2)


def test_what_cannot_be_converted_gets_a_whole_message(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(b"?")
    with pytest.raises(Unconvertible, match=r"tokenizer\.model that cannot be converted.*--tokenizer"):
        read(tmp_path)
    (tmp_path / "vocab.json").write_text("{")
    with pytest.raises(LoadError, match=r"vocab\.json that cannot be converted"):
        read(tmp_path)


def test_a_checkpoints_code_is_not_run_whatever_the_terminal_answers(tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda _: "y")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}')
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "AutoConfig"}')
    (tmp_path / "vocab.json").write_text('{"a": 0}')
    with pytest.raises(LoadError, match="cannot be converted"):
        read(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_the_usual_tokenizer_needs_no_library_and_the_older_no_torch(tmp_path):
    (tmp_path / "older").mkdir()
    (tmp_path / "older/vocab.json").write_text('{"a": 0}')
    (tmp_path / "older/merges.txt").write_text("#version: 0.2\n")
    script = f"""
import sys
from logitline_protocol.tokenizer_files import Files, read_tokenizer
assert read_tokenizer(Files({str(write(tmp_path))!r}), {{}})
assert not {{"transformers", "tokenizers", "huggingface_hub"}} & set(sys.modules)
assert read_tokenizer(Files({str(tmp_path / "older")!r}), {{"model_type": "qwen2"}})
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
