import json
from pathlib import Path

from tests.clients.common import KEY, metric, run_module
from tests.support.server import Router


def test_a_short_benchmark(url):
    server = Router(url, KEY)
    before = metric(server, "generated_tokens_total")
    run_module(
        "guidellm",
        "run",
        f"--backend=kind=openai_http,target={url},api_key={KEY}",
        "--profile=kind=concurrent,streams=2",
        "--constraint=kind=max_requests,count=4",
        "--data=kind=synthetic_text,prompt_tokens=16,output_tokens=8",
    )
    (benchmark,) = json.loads(Path("benchmarks.json").read_text())["benchmarks"]
    assert benchmark["requests"]["errored"] == []
    requests = benchmark["requests"]["successful"]
    # On a busy machine guidellm can shut down before it has recorded the last request of a stream.
    assert len(requests) >= 2
    assert metric(server, "generated_tokens_total") - before == 4 * 8
    for request in requests:
        assert request["output_tokens"] == 8
        assert request["prompt_tokens"] > 16  # the server's count, which includes the chat template
        assert request["time_to_first_token_ms"] > 0
