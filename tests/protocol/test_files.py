import json

import pytest

from logitline_protocol.engine import LoadError
from logitline_protocol.files import Files
from tests.support.hub import running_hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with running_hub(tmp_path / "cache", monkeypatch) as hub:
        yield hub


def saved(folder, text, names=("config.json", "other.json")):
    folder.mkdir()
    for name in names:
        (folder / name).write_text(text)
    return folder


def test_every_file_comes_from_the_commit_that_was_resolved(hub, tmp_path, monkeypatch):
    first = hub.push("team/model", saved(tmp_path / "1", "1"))
    files = Files("team/model")
    second = hub.push("team/model", saved(tmp_path / "2", "2"))
    hub.push("team/model", saved(tmp_path / "3", "3"), branch="next")
    assert (files.commit, files.json("other.json", int), files.find("absent")) == (first, 1, None)
    named = [
        Files(files.pinned_name),
        Files("team/model"),
        Files("team/model", "next"),
        Files("team/model@next"),
    ]
    assert [each.json("other.json", int) for each in named] == [1, 2, 3, 3]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert Files("team/model").commit == second
    assert Files("team/model", "next").json("other.json", int) == 3


def test_a_file_that_a_mirror_lacks_does_not_hide_the_others(hub, tmp_path, capsys):
    hub.is_mirror = True
    hub.push("team/model", saved(tmp_path / "1", "1"))
    files = Files("team/model")
    assert (files.find("absent"), files.json("other.json", int), capsys.readouterr().err) == (None, 1, "")


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_repository_may_hold_only_a_tokenizer(hub, tmp_path, is_mirror):
    hub.is_mirror = is_mirror
    commit = hub.push("team/words", saved(tmp_path / "1", "{}", ["tokenizer.json"]))
    assert Files("team/words").commit == commit


@pytest.mark.parametrize(
    ("name", "revision", "words"),
    [
        ("team/gated", None, "gated: accept its licence .* HF_TOKEN"),
        ("team/gated", "b" * 40, "gated: accept its licence .* HF_TOKEN"),
        ("team/model", "typo", "has no revision typo"),
        ("team/model", "b" * 40, "has no revision bbb"),
        ("team/model@main", "next", "names a revision already"),
        ("team/other", None, "neither a folder nor a model"),
        (".", "main", "only a model on the hub has a revision"),
    ],
)
def test_a_refusal_says_what_to_do(hub, tmp_path, name, revision, words):
    hub.push("team/model", saved(tmp_path / "1", "{}"))
    hub.gated.add("team/gated")
    with pytest.raises(LoadError, match=words):
        Files(name, revision).config()


def test_an_adapter_is_no_whole_model(tmp_path):
    adapter = ["adapter_config.json", "adapter_model.safetensors"]
    for folder in (
        saved(tmp_path / "1", "{}", adapter),
        saved(tmp_path / "2", "{}", [*adapter, "config.json"]),
    ):
        with pytest.raises(LoadError, match="PEFT adapter"):
            Files(str(folder)).config()
    assert Files(str(saved(tmp_path / "merged", "{}", ["adapter_config.json", "config.json"]))).config() == {}


def adapter_on(folder, *others, **origin):
    return str(
        saved(folder, json.dumps(origin), ["adapter_config.json", "adapter_model.safetensors", *others])
    )


def test_an_adapters_base_is_the_revision_that_it_names(hub, tmp_path):
    hub.push("team/model", saved(tmp_path / "1", "1"))
    commit = hub.push("team/model", saved(tmp_path / "2", "2"), branch="next")
    adapter = adapter_on(tmp_path / "a", "config.json", base_model_name_or_path="team/model", revision="next")
    assert Files(adapter).base().pinned_name == f"team/model@{commit}"
    assert Files("team/model").base() is None


@pytest.mark.parametrize(
    ("others", "base", "words"),
    [
        ((), None, "does not name its base: .* --lora"),
        ((), "/absent", "whose base /absent is neither .* --lora"),
        (("config.json", "model.safetensors"), ".", "both a model and a PEFT adapter"),
    ],
)
def test_an_adapter_without_a_clear_base_is_refused(tmp_path, others, base, words):
    with pytest.raises(LoadError, match=words):
        Files(adapter_on(tmp_path / "a", *others, base_model_name_or_path=base)).base()
