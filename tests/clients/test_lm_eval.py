"""lm-evaluation-harness with `tokenizer_backend=remote`: the server tokenizes for it."""

import json
from pathlib import Path

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

from tests.clients.common import KEY, MODEL

CITIES = ["Paris", "Rome", "Tokyo"]
COUNTRIES = ["France", "Italy", "Japan"]


@pytest.fixture
def evaluate(url, monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    rows = [{"country": country, "city": city} for country, city in zip(COUNTRIES, CITIES, strict=True)]
    Path("capitals.json").write_text(json.dumps(rows))
    data = {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "capitals.json"}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "doc_to_text": "Question: What is the capital of {{country}}?\nAnswer:",
        "doc_to_target": "city",
    }
    server = {"model": MODEL, "base_url": f"{url}/v1/completions", "auth_token": KEY}

    def evaluate(task):
        results = lm_eval.simple_evaluate(
            "local-completions",
            server | {"tokenizer_backend": "remote"},
            tasks=[data | task],
            task_manager=TaskManager(include_defaults=False),  # it would read thousands of files
        )
        return results["results"]["capitals"], results["samples"]["capitals"]

    return evaluate


def test_multiple_choice(evaluate):
    scores, samples = evaluate(
        {"output_type": "multiple_choice", "doc_to_choice": CITIES, "metric_list": [{"metric": "acc"}]}
    )
    assert scores["acc,none"] == 1
    logprobs = [logprob for sample in samples for logprob, _ in sample["filtered_resps"]]
    assert len(set(logprobs)) == 9
    assert max(logprobs) < 0


def test_generation(evaluate):
    _, samples = evaluate(
        {
            "output_type": "generate_until",
            "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 12},
            "metric_list": [{"metric": "exact_match"}],
        }
    )
    for sample, city in zip(samples, CITIES, strict=True):
        (answer,) = sample["filtered_resps"]
        assert city in answer
        assert "." not in answer
