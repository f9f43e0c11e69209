"""Finding a GGUF file, and its tokenizer."""

import pytest
from tokenizers import Tokenizer

from logitline_protocol.engine import LoadError
from logitline_protocol.files import Files
from logitline_protocol.tokenizer_files import Unconvertible, end_ids, read_tokenizer
from tests.support.gguf_files import assert_same_tokenizer, write_gguf
from tests.support.hub import running_hub

# A piece, its score and its type.
PIECES = [("<unk>", 0.0, 2), ("<s>", 0.0, 3), ("</s>", 0.0, 3), ("<0xC3>", 0.0, 6), ("<0xA9>", 0.0, 6)]
PIECES += [("ab", -3.0, 1), ("bc", -1.0, 1), ("▁a", -2.0, 1), *((each, -9.0, 1) for each in "▁abc")]
PIECES += [("<end_of_turn>", 0.0, 3), ("  ", 0.0, 4), ("[PAD14]", 0.0, 5)]
SENTENCEPIECE = dict(
    zip(("tokens", "scores", "token_type"), map(list, zip(*PIECES, strict=True)), strict=True)
)
SENTENCEPIECE |= {"model": "llama", "bos_token_id": 1, "eos_token_id": 2}


def write_words(path, others=(), **keys):
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {f"tokenizer.ggml.{key}": value for key, value in (SENTENCEPIECE | keys).items()}
    return Files(str(write_gguf(path, {"general.architecture": "llama"} | metadata | dict(others), {})))


def pieces(files, text):
    tokenizer = Tokenizer.from_buffer(read_tokenizer(files, files.config()).json)
    encoding = tokenizer.encode(text)
    return " ".join(map(tokenizer.id_to_token, encoding.ids)), tokenizer.decode(encoding.ids)


@pytest.mark.parametrize(
    ("model", "pre"), [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("openai-community/gpt2", "gpt-2")]
)
def test_ids_and_digest_are_those_of_the_original_tokenizer(tmp_path, model, pre):
    assert_same_tokenizer(model, pre, tmp_path)


def test_sentencepiece_joins_by_score_and_falls_back_to_bytes(tmp_path):
    files = write_words(tmp_path / "a.gguf")
    assert pieces(files, "abc cabé</s>") == ("<s> ▁a bc ▁ c ab <0xC3> <0xA9> </s>", "abc cabé")
    files = write_words(tmp_path / "b.gguf", add_space_prefix=False, add_bos_token=False, add_eos_token=True)
    assert pieces(files, "ab   ab") == ("ab ▁▁ ▁a b </s>", "ab   ab")


def test_the_file_gives_end_ids_templates_and_sampling_defaults(tmp_path):
    others = {
        "tokenizer.chat_template": "a",
        "tokenizer.chat_template.tool_use": "b",
        "general.sampling.temp": 0.6,
    }
    files = write_words(tmp_path / "a.gguf", others, eom_token_id=1)
    (tmp_path / "chat_template.jinja").write_text("of another model")
    saved = read_tokenizer(files, files.config())
    assert end_ids(files, files.config(), saved) == (2, 1, 12)
    assert saved.settings["chat_template"] == {"default": "a", "tool_use": "b"}
    assert files.find("chat_template.jinja") is None
    assert files.json("generation_config.json", dict)["temperature"] == 0.6


@pytest.mark.parametrize("keys", [{"model": "rwkv"}, {"model": "gpt2", "pre": "rwkv"}])
def test_an_unknown_tokenizer_is_refused_by_name(tmp_path, keys):
    with pytest.raises(Unconvertible, match=r"'rwkv', which is not implemented: give --tokenizer"):
        pieces(write_words(tmp_path / "a.gguf", **keys), "a")


@pytest.fixture
def repository(tmp_path):
    names = ["m-Q4_K_M", "m-UD-Q4_K_M", "m-UD-Q5_K_M", "m.bf16", "m-F16", "mmproj-F16", "a-Q4_0", "b-Q4_0"]
    for name in [*names, "Q8_0/m-Q8_0-00001-of-00002", "Q8_0/m-Q8_0-00002-of-00002"]:
        write_words(tmp_path / "repository" / f"{name}.gguf")
    return tmp_path / "repository"


@pytest.mark.parametrize(
    ("wanted", "file"),
    [
        ("q4_k_m", "m-Q4_K_M"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M"),
        ("Q5_K_M", "m-UD-Q5_K_M"),
        ("F16", "m-F16"),
        ("BF16", "m.bf16"),
        ("b-Q4_0.gguf", "b-Q4_0"),
    ],
)
def test_a_quantization_picks_its_file(repository, wanted, file):
    assert Files(f"{repository}:{wanted}").gguf.path.stem == file


def test_all_parts_come_from_one_commit_and_are_found_offline(repository, tmp_path, monkeypatch):
    with running_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.push("team/model", tmp_path / "empty")
        commit = hub.push("team/model", repository, branch="next")
        files = Files("team/model:Q8_0", "next")
        hub.push("team/model", tmp_path / "empty", branch="next")
        assert files.pinned_name == f"team/model:Q8_0@{commit}"
        parts = files.gguf_parts(print)
        assert [part.name for part in parts] == [f"m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        for name in files.pinned_name, "team/model:Q8_0@next":
            assert Files(name).gguf_parts(print) == parts


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("team/model:Q2_K", "no GGUF file for Q2_K; it has: BF16, F16, Q4_0, Q4_K_M, Q8_0, UD-Q4_K_M"),
        ("team/model:Q4_0", "fits several files, .*a-Q4_0.gguf.*b-Q4_0.gguf"),
        ("team/model:F16@typo", "has no revision typo"),
        ("team/model", "add a quantization"),
        ("team/other:F16", "neither a folder nor a model"),
        ("models/absent.gguf", "there is no file"),
    ],
)
def test_a_name_that_picks_no_file_says_what_to_do(repository, tmp_path, monkeypatch, name, words):
    with running_hub(tmp_path / "cache", monkeypatch) as hub, pytest.raises(LoadError, match=words):
        hub.push("team/model", repository)
        Files(name)
