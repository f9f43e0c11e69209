"""Chat replies to questions with and without a draft model, on two servers that take turns.

python -m benchmarks.serving.draft_model QUESTIONS.jsonl

Each line of the file has a "question". The time of a reply includes its prompt's.
"""

import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import typer

from logitline.config import DEFAULT_MODEL
from tests.support.server import serve


def answer(server, question, options):
    body = {"messages": [{"role": "user", "content": question}], "seed": 1, "logprobs": True} | options
    status, reply = server.call("/v1/chat/completions", body)
    assert status == 200, reply
    return reply["choices"], reply["usage"]["completion_tokens"], reply["system_fingerprint"]


def take_turn(server, questions, options):
    with ThreadPoolExecutor(len(questions)) as pool:
        start = time.perf_counter()
        replies = list(pool.map(lambda question: answer(server, question, options), questions))
        return replies, time.perf_counter() - start


def compare(drafting, plain, turns, options):
    """In each turn, its questions are sent at once."""
    seconds, tokens = {drafting: [], plain: []}, 0
    for number, questions in enumerate(turns):
        replies = {}
        for server in (plain, drafting) if number % 2 else (drafting, plain):
            replies[server], taken = take_turn(server, questions, options)
            seconds[server].append(taken)
        assert replies[drafting] == replies[plain]
        tokens += sum(count for _, count, _ in replies[plain])
    fast, slow = (tokens / sum(times) for times in seconds.values())
    ratios = [without / with_it for with_it, without in zip(*seconds.values(), strict=True)]
    print(
        f"{len(turns[0])} at once, temperature {options['temperature']}, {tokens} tokens: "
        f"{fast:.1f} tok/s with the draft model, {slow:.1f} without, {fast / slow:.2f}x "
        f"(turns: {min(ratios):.2f} to {max(ratios):.2f}, median {statistics.median(ratios):.2f})",
        flush=True,
    )


def main(
    questions: Path,
    model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    draft_model: str = DEFAULT_MODEL,
    dtype: str | None = None,
    turns: int = 8,
    max_tokens: int = 256,
    streams: int = 16,
):
    """No question is asked twice, so no prompt is cached."""
    asked = (json.loads(line)["question"] for line in questions.read_text().splitlines())
    worker = {"dtype": dtype} if dtype else {}
    with (
        serve({"model": model, "replicas": [worker | {"draft_model": draft_model}]}) as drafting,
        serve({"model": model, "replicas": [worker]}) as plain,
    ):
        for server in drafting, plain:
            answer(server, "Hello", {"max_tokens": 4})
        for temperature in 0, 0.7:
            singles = [[next(asked)] for _ in range(turns)]
            compare(drafting, plain, singles, {"temperature": temperature, "max_tokens": max_tokens})
        if streams:
            batches = [list(islice(asked, streams)) for _ in range(2)]
            compare(drafting, plain, batches, {"temperature": 0, "max_tokens": max_tokens // 8})


if __name__ == "__main__":
    typer.run(main)
