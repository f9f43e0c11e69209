"""The six workloads of docs/performance.md, on each of several running servers in turn.

python -m benchmarks.serving.workloads http://127.0.0.1:8000 http://127.0.0.1:8081
"""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import typer

from benchmarks.serving.load import complete, fresh_prompt
from tests.support.server import Router

GENERATE = {"max_tokens": 128, "temperature": 0.7, "logprobs": 5}
DECIDE = {"max_tokens": 1, "temperature": 0, "logprobs": 5}
SCORE = DECIDE | {"logprobs": 1, "echo": True}


def branches(stem_length, count, length):
    stem = fresh_prompt(stem_length)
    return [stem + fresh_prompt(length) for _ in range(count)]


def workloads():
    """Name, clients, prompts, request fields, and what one request counts for in the rate."""
    yield "single", 1, branches(0, 2, 32), GENERATE, 128
    yield "batch", 16, branches(0, 16, 128), GENERATE, 128
    yield "long", 8, branches(0, 8, 1024), GENERATE, 128
    yield "decide", 4, branches(256, 64, 24), DECIDE, 1
    yield "score", 4, branches(0, 8, 512), SCORE, 512
    yield "choices", 4, [prompt for _ in range(8) for prompt in branches(256, 4, 8)], SCORE, 1


def rate(server, clients, prompts, fields, worth):
    """0 where the server leaves out the prompt's logprobs."""
    with ThreadPoolExecutor(clients) as pool:
        start = time.perf_counter()
        replies = list(pool.map(partial(complete, server), ({"prompt": ids} | fields for ids in prompts)))
        seconds = time.perf_counter() - start
    entries = replies[0]["choices"][0]["logprobs"].get("token_logprobs", [])
    return 0 if "echo" in fields and len(entries) <= len(prompts[0]) else len(prompts) * worth / seconds


def main(urls: list[str], rounds: int = 3):
    rates = {}
    for url in urls * rounds:
        for name, *load in workloads():
            rates.setdefault(name, {}).setdefault(url, []).append(rate(Router(url), *load))
    print(f"{'':8}", *(f"{url:>24}" for url in urls))
    for name, by_server in rates.items():
        print(f"{name:8}", *(f"{statistics.median(found):24.1f}" for found in by_server.values()))


if __name__ == "__main__":
    typer.run(main)
