"""SGLang's own benchmark, which was `sglang.bench_serving` in earlier releases."""

import json
from pathlib import Path

import pytest

from tests.clients.common import KEY, run_module


@pytest.mark.parametrize("backend", ["sglang", "sglang-oai", "sglang-oai-chat"])
def test_a_short_benchmark(url, backend, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    run_module(
        "sglang.benchmark.server_traffic",
        f"--backend={backend}",
        f"--base-url={url}",
        "--dataset-name=random-ids",  # the default downloads a data set
        "--num-prompts=4",
        "--random-input-len=16",
        "--random-output-len=8",
        "--random-range-ratio=1",
        "--output-file=report.json",
        "--output-details",
    )
    report = json.loads(Path("report.json").read_text())
    assert not any(report["errors"])
    assert report["completed"] == 4
    assert report["output_lens"] == [8] * 4
    assert all(report["generated_texts"])
    assert report["mean_ttft_ms"] > 0
    assert report["server_info"]
