"""TRL's GRPOTrainer with a WeightSync, on a tiny model."""

import json
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig

from logitline.errors import RequestError
from logitline.trainers.trl import WeightSync
from tests.clients.common import run_module
from tests.clients.trainers.runs import KEY, TEXTS, tiny_trainer, train, write_tiny_model

CHATS = [[{"role": "user", "content": text}] for text in TEXTS]
LARGEST_GAP = 1e-4


@pytest.fixture(scope="module")
def model(smol, tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def shared_server(serve, model):
    with serve({"model": model, "api_key": KEY, "admin_key": KEY}) as server:
        yield server


@pytest.fixture
def server(shared_server, model):
    assert shared_server.call("/update_weights_from_disk", {"model_path": model})[0] == 200
    return shared_server


@pytest.fixture
def make(server, model, tmp_path):
    return lambda name="run", **options: tiny_trainer(server.url, model, tmp_path / name, **options)


@pytest.fixture(params=["weights", "adapter"])
def peft(request):
    return LoraConfig(r=4, target_modules="all-linear") if request.param == "adapter" else None


def completions(run):
    return [ids for batch in run.rollouts for ids in batch["completion_ids"]]


def pushed(folder):
    return list(folder.glob("logitline/**/step-*"))


def test_every_step_is_on_policy_and_the_server_ends_with_the_last_weights(make, peft, server, tmp_path):
    trainer = make(peft_config=peft, settings={"temperature": 0.7, "top_k": 50, "beta": 0.1})
    run = train(trainer)
    assert len(run.gaps) == 4
    assert max(run.gaps) < LARGEST_GAP

    [folder] = pushed(tmp_path / "run")
    assert folder.name.startswith("step-4-")
    body = {"input_ids": [5, 6], "return_logprob": True, "lora_path": "policy" if peft else None}
    reply = server.call("/generate", body | {"sampling_params": {"max_new_tokens": 1}})[1]
    [[logprob, token, _]] = reply["meta_info"]["output_token_logprobs"]
    logits = trainer.model(torch.tensor([[5, 6]])).logits[0, -1]
    assert logits.log_softmax(-1)[token].item() == pytest.approx(logprob, abs=LARGEST_GAP)


def test_without_pushes_the_steps_would_be_off_policy(make, peft, monkeypatch):
    monkeypatch.setattr(WeightSync, "on_step_end", lambda *_, **__: None)
    first, *later = train(make(peft_config=peft)).gaps
    assert first < LARGEST_GAP
    assert min(later) > 100 * LARGEST_GAP


def test_a_seed_decides_the_run(make, peft):
    first, again, other = (train(make(peft_config=peft, settings={"seed": seed})) for seed in (1, 1, 2))
    assert (again.rollouts, again.weights) == (first.rollouts, first.weights)
    assert not set(map(tuple, completions(other))) & set(map(tuple, completions(first)))


def test_a_resumed_run_ends_as_the_whole_one_did(make, peft, tmp_path):
    # TRL shuffles a resumed epoch as if it were the first, so the run stays within that.
    one_epoch = {"prompts": TEXTS * 2, "peft_config": peft}
    whole = train(make(**one_epoch, settings={"save_steps": 2}))
    trainer = make(**one_epoch, eval_dataset=Dataset.from_dict({"prompt": TEXTS[:1]}))
    trainer.evaluate()  # this gives the server the weights from before the checkpoint is read
    resumed = train(trainer, resume_from_checkpoint=str(tmp_path / "run/checkpoint-2"))
    assert (resumed.rollouts, resumed.weights) == (whole.rollouts[2:], whole.weights)
    assert len(pushed(tmp_path / "run")) == 1


def test_no_two_rows_share_a_draw_when_a_step_has_several_batches_and_evaluations(make):
    settings = {"learning_rate": 0.0, "max_steps": 2, "eval_strategy": "steps", "eval_steps": 1}
    settings |= {"gradient_accumulation_steps": 2, "steps_per_generation": 1}
    same = ["One"] * 4
    run = train(make(prompts=same, settings=settings, eval_dataset=Dataset.from_dict({"prompt": same})))
    assert len(set(map(tuple, completions(run)))) == len(completions(run)) == 2 * (16 + 16)


@pytest.mark.parametrize("prompts", [TEXTS, CHATS], ids=["plain", "conversational"])
def test_greedy_rollouts_are_those_of_the_trainer_without_a_server(make, prompts):
    settings = {"repetition_penalty": 1.5, "generation_kwargs": {"do_sample": False}}
    alone = make(settings=settings, rollout_func=None, callbacks=[])
    prompt_ids, completion_ids, *_ = alone._generate(prompts)
    trainer = make(settings=settings)
    rollouts = trainer.rollout_func(prompts, trainer)
    assert (rollouts["prompt_ids"], rollouts["completion_ids"]) == (prompt_ids, completion_ids)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}], ids=str)
def test_filters_reach_the_server(make, narrow):
    def distinct(settings):
        trainer = make(settings=settings)
        return len(set(map(tuple, trainer.rollout_func(["One"] * 4, trainer)["completion_ids"])))

    assert (distinct({}), distinct(narrow)) == (4, 1)


def test_a_rollout_ends_with_the_trainers_end_id(make):
    trainer = make()
    [ids] = trainer.rollout_func(["One"], trainer)["completion_ids"]
    trainer = make(settings={"generation_kwargs": {"eos_token_id": ids[2]}})
    assert trainer.rollout_func(["One"], trainer)["completion_ids"] == [ids[:3]]


def test_a_refused_push_leaves_the_served_folder(make, tmp_path):
    train(make(peft_config=LoraConfig(r=4), settings={"max_steps": 1}))
    [served] = pushed(tmp_path / "run")
    with pytest.raises(RequestError, match=r"(?i)dora"):
        make(peft_config=LoraConfig(r=4, use_dora=True)).train()
    assert (served / "adapter_model.safetensors").exists()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"callbacks": []}, "callbacks"),
        ({"settings": {"generation_kwargs": {"typical_p": 0.5}}}, "typical_p"),
        ({"settings": {"vllm_structured_outputs_regex": "a+"}}, "vllm_structured_outputs_regex"),
    ],
    ids=["callbacks", "typical_p", "regex"],
)
def test_what_would_be_ignored_is_refused_by_name(make, options, named):
    with pytest.raises(ValueError, match=named):
        make(**options).train()


def test_an_image_is_refused(make):
    trainer = make()
    with pytest.raises(ValueError, match="`image`"):
        trainer.rollout_func([[{"role": "user", "content": [{"type": "image"}]}]], trainer)


def test_two_processes_share_the_rows_of_one(make, server, model, tmp_path, monkeypatch):
    alone = train(make(settings={"max_steps": 1}))
    monkeypatch.chdir(Path(__file__).parents[3])
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launch = [
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    program = ["--module", "tests.clients.trainers.two_processes", server.url, model, tmp_path]
    run_module("torch.distributed.run", *launch, *program)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    halves = [report["rollouts"][0]["completion_ids"] for report in (first, second)]
    assert halves[0] + halves[1] == completions(alone)
    assert len(first["gaps"]) == 4
    assert max(first["gaps"] + second["gaps"]) < LARGEST_GAP
