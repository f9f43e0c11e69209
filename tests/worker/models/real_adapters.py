"""Adapters on published weights, against PEFT in float64. `make test-models` runs this file."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer

from logitline_protocol.engine import LoadError
from tests.support.adapters import attach, train_at_random, write_adapter
from tests.support.oracle import load_oracle, oracle_logprobs
from tests.support.worker import ask, make_worker
from tests.worker.models.test_against_transformers import TEXT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def worker():
    return make_worker(MODEL)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"r": 16, "lora_alpha": 32}),
        (torch.bfloat16, {"r": 64, "lora_alpha": 16, "use_rslora": True, "rank_pattern": {"k_proj": 8}}),
    ],
)
def test_logprobs_agree_with_peft(worker, tmp_path, dtype, options):
    config = LoraConfig(target_modules="all-linear", **options)
    train_at_random(get_peft_model(load_oracle(MODEL), config), dtype).save_pretrained(tmp_path)
    ids = AutoTokenizer.from_pretrained(MODEL)(TEXT)["input_ids"]
    expected = oracle_logprobs(PeftModel.from_pretrained(load_oracle(MODEL), tmp_path), ids)
    expected = expected[range(len(ids) - 1), ids[1:]]

    def distances(adapter):
        scores = ask(worker, ids, 0, prompt_logprobs=0, adapter=adapter).prompt_scores
        return (torch.tensor([each.logprob for each in scores], dtype=torch.float64) - expected).abs()

    errors, effects = distances(attach(worker, tmp_path)), distances("")
    print(f"\nerrors: mean {errors.mean():.1e}, most {errors.max():.1e}; effects: most {effects.max():.1f}")
    assert errors.max() < 2e-4 < 0.5 < effects.max()


def test_an_adapter_for_a_sibling_of_the_same_shape_is_refused(worker, tmp_path):
    write_adapter(tmp_path, MODEL, base_model_name_or_path="HuggingFaceTB/SmolLM2-135M")
    with pytest.raises(LoadError, match="for another model, HuggingFaceTB/SmolLM2-135M,"):
        worker.read_adapter(str(tmp_path))
