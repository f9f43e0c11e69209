import json
import random

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer

from logitline_protocol.engine import LoadError
from logitline_worker.models.registry import read_family
from tests.support.oracle import assert_close_to, graph_logprobs, load_oracle, oracle_logprobs
from tests.support.tiny_model import FAMILY_NAMES, VOCABULARY, tiny_config, write_tiny_model
from tests.support.worker import ask, make_worker
from tests.worker.models.variants import LONGROPE, VARIANTS

TEXT = (
    "A baker sells 14 loaves on Monday and twice as many on Tuesday. Café prices rose by 3% that week. " * 8
)
# transformers does its norms, rope and softmax in float32, whatever the model's type.
TOLERANCE = 5e-5
# Their tiny models magnify rounding: transformers in float32 is itself off by up to 1e-4.
HYBRID_TOLERANCES = {"qwen3_5_text": 1e-4, "qwen3_5_moe_text": 2e-4}


def assert_agrees(model, prompt, tolerance=TOLERANCE, **settings):
    reply = ask(make_worker(model, **settings), prompt, 12, seed=5, logprobs=5, prompt_logprobs=5)
    assert_close_to(load_oracle(model), prompt, reply, tolerance)


def assert_means_the_same_saved_again(folder):
    """Or a weight update from a trainer would be refused."""
    AutoConfig.from_pretrained(folder).save_pretrained(folder / "again")
    first, again = (json.loads((each / "config.json").read_text()) for each in (folder, folder / "again"))
    assert first != again
    assert read_family(again).describe() == read_family(first).describe()


def random_prompt(length):
    return random.Random(length).choices(range(VOCABULARY), k=length)


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_every_family_agrees(tmp_path, family):
    tolerance = HYBRID_TOLERANCES.get(family, TOLERANCE)
    assert_agrees(write_tiny_model(tmp_path, family), random_prompt(200), tolerance)
    assert_means_the_same_saved_again(tmp_path)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma4_text"])
@pytest.mark.parametrize(("dtype", "shards"), [(torch.float16, 3), (torch.float32, 2)])
def test_every_weight_type_agrees(tmp_path, family, dtype, shards):
    assert_agrees(write_tiny_model(tmp_path, family, dtype=dtype, shards=shards), random_prompt(300))


@pytest.mark.parametrize("variant", VARIANTS)
def test_config_options_mean_what_they_do_in_transformers(tmp_path, variant):
    family, options = VARIANTS[variant]
    model, ids = write_tiny_model(tmp_path, family, **options), random_prompt(150)
    assert (graph_logprobs(model, ids) - oracle_logprobs(load_oracle(model), ids)).abs().max() < TOLERANCE
    assert_means_the_same_saved_again(model)


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_what_a_config_leaves_out_has_transformers_default(tmp_path, family):
    """Each key in turn is left out, unless the family then asks for it."""
    config = tiny_config(family, hidden_size=384)  # which the default numbers of heads divide
    for key in list(config):
        shorter = {other: value for other, value in config.items() if other != key}
        try:
            read_family(shorter)
        except LoadError:
            continue
        config = shorter
    assert "rms_norm_eps" not in config
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_means_the_same_saved_again(tmp_path)


def test_longrope_has_one_list_of_factors_for_all_requests(tmp_path, capsys):
    model = write_tiny_model(tmp_path, "phi3", rope_scaling=LONGROPE, original_max_position_embeddings=64)
    short = make_worker(model)
    assert short.ready.ctx == 64
    assert "LongRoPE: the short factors" in capsys.readouterr().err
    assert make_worker(model, context=64).ready.fingerprint == short.ready.fingerprint
    assert_agrees(model, random_prompt(52))

    long = make_worker(model, context=65)
    assert "LongRoPE: all positions take the long factors" in capsys.readouterr().err
    assert long.ready.fingerprint != short.ready.fingerprint
    assert_agrees(model, random_prompt(100), context=200)

    ids, wide = random_prompt(100), make_worker(model, context=200)
    assert wide.ready.fingerprint == long.ready.fingerprint
    start = ask(long, ids[:20], 1, prompt_logprobs=1).prompt_scores
    assert start == ask(wide, ids, 1, prompt_logprobs=1).prompt_scores[:19]
    assert start != ask(short, ids[:20], 1, prompt_logprobs=1).prompt_scores


# GPT-2's logits lie near -100, where float32 itself is only good to 1e-5.
@pytest.mark.parametrize(
    ("model", "tolerance"), [("HuggingFaceTB/SmolLM2-135M-Instruct", 1e-4), ("openai-community/gpt2", 5e-4)]
)
def test_real_checkpoints_agree(model, tolerance):
    assert_agrees(model, AutoTokenizer.from_pretrained(model)(TEXT)["input_ids"], tolerance)
