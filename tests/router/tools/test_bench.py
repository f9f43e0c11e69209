import asyncio
import json
import socket
import subprocess
import sys

import pytest
from aiohttp import web

from logitline.tools.bench import Timing, Workload, summarize
from logitline.tools.completions import Usage
from tests.support.mock_server import mock_server

TOKEN = {"choices": [{"text": "a"}]}
END = {"choices": [{"text": "", "finish_reason": "length"}]}


def events(*frames):
    text = ": a comment\r\n\r\n" + "".join(f"data:{json.dumps(frame)}\r\n\r\n" for frame in frames)
    return web.Response(text=text, content_type="text/event-stream")


@pytest.mark.parametrize("flags", [[], ["--chat", "--logprobs", 3, "--rate", 500]])
def test_every_token_of_a_real_router_is_counted(logitline, tools_server, flags):
    sizes = ["--requests", 12, "--prompt-tokens", 20, "--max-tokens", 5]
    code, out, _ = logitline("bench", tools_server.url + "/v1", *sizes, "--json", *flags)
    report = json.loads(out)
    assert (code, report["completed"], report["failed"], report["output_tokens"]) == (0, 12, 0, 60)
    assert report["prompt_tokens"] > 240 if flags else report["prompt_tokens"] == 240
    assert 0 < report["time_to_first_token_ms"]["p50"] <= report["end_to_end_latency_ms"]["p50"]


def test_the_figures_follow_from_the_timings():
    workload = Workload(model="m", requests=3, concurrency=1, prompt_tokens=1, max_tokens=1)
    timings = [Timing([0.1, 0.2, 0.5], 0.5, Usage(10, 5)), Timing([0.3], 0.7, Usage(30, 1))]
    report = summarize(workload, timings, {"refused": 1}, seconds=2)
    assert (report.requests_per_second, report.output_tokens_per_second) == (1, 3)
    assert (report.prompt_tokens_per_second, report.failed) == (20, 1)
    assert report.time_to_first_token_ms.p50 == pytest.approx(200)
    assert report.inter_token_latency_ms.p90 == pytest.approx(280)
    assert report.time_per_output_token_ms.mean == pytest.approx(100)
    assert report.end_to_end_latency_ms.max == pytest.approx(700)


def test_the_load_has_the_shape_that_was_asked_for(logitline):
    bodies, three_open = [], asyncio.Barrier(3)

    async def handler(request, body):
        assert request.headers["Authorization"] == "Bearer secret"
        bodies.append(body)
        if len(bodies) > 1:
            await asyncio.wait_for(three_open.wait(), 30)
        return events(TOKEN, TOKEN, END)

    flags = ["--requests", 6, "--concurrency", 3, "--prompt-tokens", 30, "--shared-prefix", 10, "--seed", 1]
    with mock_server(handler) as url:
        code, out, _ = logitline(
            "bench", url, *flags, "--api-key", "secret", "--extra", '{"ignore_eos": null, "top_k": 4}'
        )
    assert code == 0
    assert "chunks/s" in out and "inter-token latency" in out
    assert len({body["prompt"] for body in bodies}) == 7
    shared = [
        len(set(words)) == 1 for words in zip(*(body["prompt"].split() for body in bodies), strict=True)
    ]
    assert shared == [True] * 10 + [False] * 20
    assert all(body["top_k"] == 4 and "ignore_eos" not in body for body in bodies)


def test_every_kind_of_failure_is_counted(logitline):
    replies = [
        events(TOKEN, END),
        events(TOKEN, END),
        events(TOKEN),
        events(TOKEN, {"error": {"message": "it broke\x1b[2J"}}),
        events("not a chunk"),
        web.json_response({"error": {"message": "too busy"}}, status=429),
    ]

    async def handler(request, body):
        return replies.pop(0)

    with mock_server(handler) as url:
        code, out, _ = logitline("bench", url, "--requests", 5)
    assert code == 1 and "4 failed" in out and "\x1b" not in out
    for cause in ("without a finish_reason", "it broke", "cannot be read", "too busy [status 429]"):
        assert cause in out


@pytest.mark.parametrize("command", ["bench", "verify"])
def test_a_server_that_cannot_be_used_is_one_line(logitline, tools_server, command):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for arguments, cause in [
            ([f"127.0.0.1:{closed.getsockname()[1]}"], "cannot reach"),
            (["http://"], "not a URL"),
            ([tools_server.url, "--model", "other"], "other"),
        ]:
            code, out, err = logitline(command, *arguments)
            assert (code, out, err.count("\n")) == (2, "", 1)
            assert cause in err


def test_the_commands_import_nothing_slow_until_they_run():
    code = "import sys, logitline.cli; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers", "numpy", "aiohttp"} & set(modules)
