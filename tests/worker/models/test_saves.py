"""Checkpoints as trainers leave them, at the start and in a weight update."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from logitline_protocol.engine import LoadError
from logitline_worker.checkpoint.checkpoint import Checkpoint
from tests.support.tiny_model import write_tiny_model
from tests.support.worker import ask, make_worker


def edit_tensors(folder, edit):
    file = folder / "model.safetensors"
    save_file(edit({name: tensor.clone() for name, tensor in load_file(file).items()}), file)
    return folder


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def pickle(folder, shards=1, **options):
    tensors = load_file(folder / "model.safetensors")
    files = ["pytorch_model.bin"] if shards == 1 else [f"part-{n}.bin" for n in range(shards)]
    places = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        state = {
            name: torch.nn.Parameter(tensors[name].t().contiguous().t())
            for name in tensors
            if places[name] == file
        }
        torch.save(state, folder / file, **options)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (folder / "model.safetensors").unlink()


SAVES = {
    "wrapper class": lambda folder: edit_json(folder / "config.json", architectures=["FSDPLlamaForCausalLM"]),
    "base class": lambda folder: edit_json(folder / "config.json", architectures=["LlamaModel"]),
    "base names": lambda folder: edit_tensors(
        folder, lambda tensors: {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    ),
    "doubled prefix": lambda folder: edit_tensors(
        folder, lambda tensors: {f"model.{name}": tensor for name, tensor in tensors.items()}
    ),
    "value head": lambda folder: edit_tensors(
        folder, lambda tensors: tensors | {"v_head.summary.weight": torch.ones(1, 96)}
    ),
    "pickled": pickle,
    "pickled shards": lambda folder: pickle(folder, shards=2),
    "pickled long ago": lambda folder: pickle(folder, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("save", SAVES)
def test_the_same_weights_saved_otherwise_are_the_same_model(tiny, tmp_path, save):
    SAVES[save](write_tiny_model(tmp_path))
    ours, reference = make_worker(tmp_path), make_worker(tiny)
    assert ours.ready.fingerprint == reference.ready.fingerprint
    assert ask(ours, [1, 7], 3, logprobs=1) == ask(reference, [1, 7], 3, logprobs=1)


def test_a_head_that_differs_is_used_though_the_config_ties_it(tiny, tmp_path):
    def with_head(name, scale, **config):
        folder = write_tiny_model(tmp_path / name)
        edit_json(folder / "config.json", **config)
        edit_tensors(
            folder, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] * scale}
        )
        return make_worker(folder)

    workers = [with_head("a", -1), with_head("b", 2), with_head("c", 1), make_worker(tiny)]
    assert len({worker.ready.fingerprint for worker in workers}) == 4
    untied = with_head("d", -1, tie_word_embeddings=False)
    assert ask(workers[0], [1], 3, logprobs=1) == ask(untied, [1], 3, logprobs=1)


def test_a_wrappers_prefix_is_named(tmp_path):
    edit_tensors(
        write_tiny_model(tmp_path), lambda tensors: {f"_orig_mod.{k}": v for k, v in tensors.items()}
    )
    with pytest.raises(LoadError, match=r"only _orig_mod\.model"):
        make_worker(tmp_path)


def test_a_pickle_runs_no_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "touched").touch, ()

    pickle(write_tiny_model(tmp_path))
    torch.save({"a": Touch()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(LoadError, match="more than plain tensors"):
        make_worker(tmp_path)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    "content", [b"[" * 100_000, b'{"a":' * 100_000, b"", b"\xff\x00", b"[1]", b"9" * 5000], ids=len
)
@pytest.mark.parametrize(
    "file",
    [
        "config",
        "generation_config",
        "tokenizer",
        "tokenizer_config",
        "special_tokens_map",
        "added_tokens",
        "model.safetensors.index",
    ],
)
def test_an_unreadable_file_in_an_update_is_a_load_error(tiny, tmp_path, file, content):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / f"{file}.json").write_bytes(content)
    with pytest.raises(LoadError, match=r"cannot be (read|used)"):
        make_worker(tiny).load(str(tmp_path), "new")


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("config", {"num_hidden_layers": 10**12}),
        ("config", {"architectures": 5, "model_type": "\ud800"}),
        ("config", {"\ud800": 1}),
        ("config", {"hidden_act": "\ud800"}),
        ("config", {"rope_theta": 10**400}),
        ("config", {"vocab_size": 10**30}),
        ("tokenizer_config", {"eos_token": "\ud800"}),
        ("tokenizer_config", {"eos_token": {"content": 5}}),
        ("tokenizer_config", {"added_tokens_decoder": {"x": {"content": "a"}}}),
    ],
    ids=ascii,
)
def test_so_is_an_absurd_value(tiny, tmp_path, file, changes):
    edit_json(shutil.copytree(tiny, tmp_path / "new") / f"{file}.json", **changes)
    with pytest.raises(LoadError) as refusal:
        make_worker(tiny).load(str(tmp_path / "new"), "2")
    assert len(str(refusal.value).encode()) < 1000


def test_an_update_keeps_the_tokenizer_and_refuses_another_vocabulary(tiny, tmp_path):
    first, file = Checkpoint(str(tiny), print), write_tiny_model(tmp_path, eos_token_id=5) / "tokenizer.json"
    file.write_text(file.read_text().replace("<|start|>", "<|other|>"))
    with pytest.raises(LoadError, match=f"{tmp_path} has another vocabulary"):
        first.successor(str(tmp_path))
    given = Checkpoint(str(tmp_path), print, tokenizer=str(tiny)).successor(str(tmp_path))
    file.unlink()
    for new in given, first.successor(str(tmp_path)):
        assert (new.tokenizer_json, new.tokenizer_digest) == (first.tokenizer_json, first.tokenizer_digest)
        assert new.end_ids == [0, 5]
    assert Checkpoint(str(tmp_path), print).tokenizer_json is None
    with pytest.raises(LoadError, match="has no tokenizer"):
        Checkpoint(str(tiny), print, tokenizer=str(tmp_path))
