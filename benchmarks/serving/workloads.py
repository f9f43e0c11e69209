"""The workloads of docs/performance.md, on each of several running servers in turn.

python -m benchmarks.serving.workloads http://127.0.0.1:8000 http://127.0.0.1:8081 [--only NAME]...
"""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated

import typer

from benchmarks.serving.load import complete, fresh_prompt
from tests.support.server import Router

PATIENCE_SECONDS = 900
USUAL = ("single", "batch", "long", "decide", "score", "choices")
ON_REQUEST = ("document", "crowd", "cold")  # other servers need settings of their own for the first two


def workloads(shrink):
    """Name, clients, prompts, request fields, and what one request counts for in the rate."""

    def scaled(tokens):
        return -(-tokens // shrink)

    def branches(stem_length, count, length):
        stem = fresh_prompt(scaled(stem_length))
        return [stem + fresh_prompt(scaled(length)) for _ in range(count)]

    generate = {"max_tokens": scaled(128), "temperature": 1, "logprobs": 5}
    brief = generate | {"max_tokens": scaled(32)}
    decide = {"max_tokens": 1, "temperature": 0, "logprobs": 5}
    score = decide | {"logprobs": 1, "echo": True}
    yield "single", 1, branches(0, 2, 32), generate, scaled(128)
    yield "batch", 16, branches(0, 16, 128), generate, scaled(128)
    yield "long", 8, branches(0, 8, 1024), generate, scaled(128)
    yield "decide", 4, branches(256, 64, 24), decide, 1
    yield "score", 4, branches(0, 8, 512), score, scaled(512)
    yield "choices", 4, [prompt for _ in range(8) for prompt in branches(256, 4, 8)], score, 1
    yield "document", 1, branches(0, 1, 8000), brief, scaled(8000)
    yield "cold", 4, branches(0, 8, 256 + 24), decide, 1  # `decide` with nothing shared
    yield "crowd", 160, branches(0, 160, 32), brief, scaled(32)


def rate(server, clients, prompts, fields, worth):
    """0 where the server leaves out the prompt's logprobs."""
    with ThreadPoolExecutor(clients) as pool:
        start = time.perf_counter()
        replies = list(pool.map(partial(complete, server), ({"prompt": ids} | fields for ids in prompts)))
        seconds = time.perf_counter() - start
    assert {reply["usage"]["completion_tokens"] for reply in replies} == {fields["max_tokens"]}
    entries = replies[0]["choices"][0]["logprobs"].get("token_logprobs", [])
    return 0 if "echo" in fields and len(entries) <= len(prompts[0]) else len(prompts) * worth / seconds


def main(
    urls: list[str],
    rounds: int = 3,
    only: Annotated[list[str] | None, typer.Option(help=f"Any of {', '.join(USUAL + ON_REQUEST)}.")] = None,
    shrink: Annotated[int, typer.Option(min=1, help="Divide all lengths by this, for a large model.")] = 1,
):
    if unknown := set(only or ()) - {*USUAL, *ON_REQUEST}:
        raise typer.BadParameter(f"there is no workload {min(unknown)}", param_hint="--only")
    servers = [Router(url, timeout=PATIENCE_SECONDS) for url in urls]
    for server in servers:
        # Whatever it does on first use is not timed.
        rate(server, 2, [fresh_prompt(16), fresh_prompt(16)], {"max_tokens": 4, "logprobs": 5}, 1)
    rates = {}
    for _ in range(rounds):
        servers.reverse()
        for name, *load in workloads(shrink):
            # One workload's turns are side by side, because the machine's speed drifts.
            for server in servers if name in (only or USUAL) else ():
                rates.setdefault(name, {}).setdefault(server.url, []).append(rate(server, *load))
    print(f"{'':8}", *(f"{url:>24}" for url in urls))
    for name, by_server in rates.items():
        print(f"{name:8}", *(f"{statistics.median(by_server[url]):24.2f}" for url in urls))


if __name__ == "__main__":
    typer.run(main)
