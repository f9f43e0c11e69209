import random

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.tiny_model import CONFIGS, VOCABULARY, write_tiny_model
from tests.support.worker import ask, make_worker

TEXT = (
    "A baker sells 14 loaves on Monday and twice as many on Tuesday. Café prices rose by 3% that week. " * 8
)


def reference_logprobs(model, ids):
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float64)(torch.tensor([ids])).logits
    return logits[0].log_softmax(-1)


def assert_agrees(model, prompt, tolerance):
    reply = ask(make_worker(model), prompt, 12, seed=5, logprobs=5, prompt_logprobs=5)
    ids = prompt + reply.tokens
    expected = reference_logprobs(model, ids)
    found = reply.prompt_scores + reply.scores
    assert len(found) == len(ids) - 1
    for row, token, scores in zip(expected, ids[1:], found, strict=False):
        assert scores.logprob == pytest.approx(row[token].item(), abs=tolerance)
        assert scores.top_logprobs == pytest.approx(row.topk(5).values.tolist(), abs=tolerance)
        assert scores.top_logprobs == pytest.approx(row[scores.top_ids].tolist(), abs=tolerance)


def random_prompt(length):
    return random.Random(length).choices(range(VOCABULARY), k=length)


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize(("dtype", "shards"), [(torch.bfloat16, 1), (torch.float16, 3), (torch.float32, 2)])
def test_every_family_and_weight_type_agrees(tmp_path, family, dtype, shards):
    assert_agrees(write_tiny_model(tmp_path, family, dtype=dtype, shards=shards), random_prompt(300), 5e-5)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("llama", {"rope_scaling": None, "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}),
        ("llama", {"sliding_window": 8, "num_key_value_heads": 6}),
        ("mistral", {"sliding_window": None, "num_key_value_heads": 1}),
        ("mistral", {"sliding_window": 130}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("qwen2", {"use_sliding_window": False}),
        (
            "qwen3",
            {
                "use_sliding_window": True,
                "sliding_window": 33,
                "layer_types": ["sliding_attention", "full_attention"],
            },
        ),
    ],
)
def test_config_options_mean_what_they_do_in_transformers(tmp_path, family, options):
    assert_agrees(write_tiny_model(tmp_path, family, **options), random_prompt(290), 5e-5)


# GPT-2's logits lie near -100, where float32 itself is only good to 1e-5.
@pytest.mark.parametrize(
    ("model", "tolerance"), [("HuggingFaceTB/SmolLM2-135M-Instruct", 1e-4), ("openai-community/gpt2", 5e-4)]
)
def test_real_checkpoints_agree(model, tolerance):
    assert_agrees(model, AutoTokenizer.from_pretrained(model)(TEXT)["input_ids"], tolerance)
