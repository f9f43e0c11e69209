"""Published weights through the real server, against transformers in float64.

`make test-models` runs this file. Its name keeps it out of `make test`: it downloads 4 GB, and its
largest model takes 11 GB in float64.
"""

import json
import re
import statistics
from typing import NamedTuple

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer

from logitline_protocol.files import Files
from logitline_protocol.machine import usable_threads
from logitline_worker.models.registry import read_family
from tests.support.oracle import load_oracle, oracle_logprobs
from tests.support.server import serve

torch.set_num_threads(usable_threads())  # This file runs alone, and the oracle has made torch's first call.

TEXT = (
    "The lighthouse keeper kept a ledger of every ship that passed. In March 1887 she counted 214 of them, "
    "and in April only 96, because the fog did not lift. Her café-owning brother, who doubted everything, "
    "asked how she could count what she could not see.\n\n"
    "def total(months):\n    return sum(months.values())\n\n"
    "She told him that each horn had a voice of its own, and that she had known them for twenty years."
)


class Checked(NamedTuple):
    name: str
    tolerance: float
    chats: bool = True
    # The share of positions that may be further off, since a near tie may give a row another expert.
    outliers: float = 0.0


MODELS = [
    # Its logits lie near 800, where transformers in float32 is off by 8e-4 too.
    Checked("EleutherAI/pythia-160m", 5e-3, chats=False),
    Checked("ibm-granite/granite-4.0-350m", 2e-4),
    Checked("ibm-granite/granite-3.1-1b-a400m-instruct", 2e-4, outliers=0.05),
]


@pytest.fixture(scope="module", params=MODELS, ids=lambda checked: checked.name)
def model(request):
    return request.param


@pytest.fixture(scope="module")
def server(model):
    with serve({"model": model.name, "replicas": [{"kv_tokens": 2048}]}) as running:
        yield running


def answer(server, path, **body):
    status, reply = server.call(path, body)
    assert status == 200, reply
    return reply


def complete(server, prompt, **options):
    reply = answer(server, "/v1/completions", prompt=prompt, logprobs=0, return_token_ids=True, **options)
    return reply["choices"][0]


def test_logprobs_agree_with_transformers(model, server):
    scored = complete(server, TEXT, max_tokens=0, echo=True)
    ids = scored["prompt_token_ids"]
    assert ids == AutoTokenizer.from_pretrained(model.name)(TEXT)["input_ids"]
    expected = oracle_logprobs(load_oracle(model.name), ids)[range(len(ids) - 1), ids[1:]].tolist()
    found = scored["logprobs"]["token_logprobs"][1:]
    errors = [abs(ours - theirs) for ours, theirs in zip(found, expected, strict=True)]
    print(f"\n{model.name}: {len(errors)} errors, mean {statistics.mean(errors):.1e}, most {max(errors):.1e}")
    assert sum(error > model.tolerance for error in errors) <= model.outliers * len(errors)


def test_generation_equals_rescoring_from_a_cold_cache(server):
    made = complete(server, TEXT[:200], max_tokens=40, seed=3, ignore_eos=True)
    assert server.call("/flush_cache", {})[0] == 200
    scored = complete(server, made["prompt_token_ids"] + made["token_ids"], max_tokens=0, echo=True)
    assert scored["logprobs"]["token_logprobs"][-40:] == made["logprobs"]["token_logprobs"]


def test_a_chat_is_answered_and_ends(model, server):
    messages = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
    status, reply = server.call(
        "/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 60}
    )
    if not model.chats:
        assert (status, "no chat template" in reply["error"]["message"]) == (400, True)
        return
    [choice] = reply["choices"]
    assert ("Paris" in choice["message"]["content"], choice["finish_reason"]) == (True, "stop")
    rendered = AutoTokenizer.from_pretrained(model.name).apply_chat_template(
        messages, add_generation_prompt=True
    )
    assert reply["usage"]["prompt_tokens"] == len(rendered["input_ids"])


def test_a_grammar_is_followed(server):
    pattern = r"[A-Z][a-z]{2,9}, \d{4}"
    made = complete(server, "Place and year: ", max_tokens=30, seed=1, structured_outputs={"regex": pattern})
    assert re.fullmatch(pattern, made["text"])
    assert made["finish_reason"] == "stop"


def test_the_config_means_the_same_saved_again(model, tmp_path):
    AutoConfig.from_pretrained(model.name).save_pretrained(tmp_path)
    again = json.loads((tmp_path / "config.json").read_text())
    assert read_family(again).describe() == read_family(Files(model.name).config()).describe()
