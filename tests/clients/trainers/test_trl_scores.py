"""`logitline score` on TRL's rows, against what its trainers make of them."""

import json
import subprocess

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import tests.support.server
from tests.clients.trainers.runs import SMOL

ASK = [{"role": "user", "content": "What colour is the sky?"}]
BLUE, GREEN = ([{"role": "assistant", "content": text}] for text in ("It is blue.", "Green, mostly."))
PREFERENCES = {
    "plain": [
        {"prompt": "The sky is", "chosen": " blue.", "rejected": " green, mostly."},
        {"prompt": "The sky is bl", "chosen": "ue.<|im_end|>", "rejected": " green."},
    ],
    "plain, implicit": [
        {"chosen": "The sky is blue.", "rejected": "The sky is green."},
        {"chosen": "The sky is blue", "rejected": "The sky is blue and wide"},
    ],
    "conversational": [{"prompt": ASK, "chosen": BLUE, "rejected": GREEN + ASK + BLUE}],
    "conversational, implicit": [{"chosen": ASK + GREEN + ASK + BLUE, "rejected": ASK + GREEN + ASK + GREEN}],
}
COMPLETIONS = {
    "plain": {"prompt": "The sky is ", "completion": "blue."},
    "conversational": {"prompt": ASK, "completion": BLUE},
}
ON_THE_CPU = {"use_cpu": True, "bf16": False, "report_to": "none"}


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)


@pytest.fixture
def score(smol, tmp_path):
    def run(dataset, name="rows"):
        source, target = tmp_path / f"{name}.parquet", tmp_path / f"{name}.jsonl"
        dataset.to_parquet(source)
        subprocess.check_call([*tests.support.server.LOGITLINE, "score", source, target, "--url", smol.url])
        return [json.loads(line)["logprobs"] for line in target.read_text().splitlines()]

    return run


@pytest.mark.parametrize("kind", PREFERENCES)
def test_a_preference_has_dpos_reference_logprobs(model, score, tmp_path, kind):
    dataset = Dataset.from_list(PREFERENCES[kind])
    settings = DPOConfig(tmp_path, precompute_ref_log_probs=True, **ON_THE_CPU)
    prepared = DPOTrainer(model, args=settings, train_dataset=dataset).train_dataset
    for ours, theirs in zip(score(dataset), prepared, strict=True):
        for side in "chosen", "rejected":
            print(kind, side, f"{abs(ours[side]['sum'] - theirs[f'ref_{side}_logps']):.1e}")
            assert ours[side]["token_ids"] == theirs[f"{side}_ids"]
            assert ours[side]["sum"] == pytest.approx(theirs[f"ref_{side}_logps"], abs=1e-3)


@pytest.mark.parametrize("kind", COMPLETIONS)
def test_a_completion_and_its_ids_have_the_tokens_that_sft_trains_on(model, score, tmp_path, kind):
    dataset = Dataset.from_list([COMPLETIONS[kind]])
    prepared = SFTTrainer(model, SFTConfig(tmp_path, **ON_THE_CPU), train_dataset=dataset).train_dataset
    [ours] = score(dataset)
    assert ours["token_ids"] == [label for label in prepared[0]["labels"] if label != -100]
    assert score(prepared, "prepared") == [ours]
