"""Load a server with streamed requests and time them."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec import Struct

from logitline.errors import RequestError
from logitline.tools.client import Client, describe, error_message
from logitline.tools.completions import Chunk, Usage, prompt_fields, random_text, route
from logitline.tools.tables import print_table


class Workload(Struct, frozen=True, kw_only=True):
    model: str
    requests: int
    concurrency: int
    rate: float | None = None  # arrivals a second; None sends a request whenever one ends
    prompt_tokens: int
    shared_prefix: int = 0
    max_tokens: int
    temperature: float = 1.0
    logprobs: int | None = None
    chat: bool = False
    seed: int = 0
    extra: dict[str, Any] = {}


class Timing(Struct):
    """One request. Times are in seconds from its arrival."""

    chunks: list[float]
    end: float
    usage: Usage | None

    @property
    def output_tokens(self) -> int:
        return self.usage.completion_tokens if self.usage else len(self.chunks)


class Spread(Struct):
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class Report(Struct, kw_only=True):
    workload: Workload
    completed: int
    failed: int
    errors: dict[str, int]
    seconds: float
    counted_by: str  # "usage", or "chunks" for a server that reports no usage
    prompt_tokens: int
    output_tokens: int
    requests_per_second: float
    prompt_tokens_per_second: float
    output_tokens_per_second: float
    time_to_first_token_ms: Spread | None
    inter_token_latency_ms: Spread | None
    time_per_output_token_ms: Spread | None
    end_to_end_latency_ms: Spread | None


async def run(client: Client, workload: Workload, on_done: Callable[[], object] = lambda: None) -> Report:
    """The first request is not timed. It warms the server up, and raises RequestError if it fails."""
    requests = _requests(workload)
    await _time(client, workload, next(requests)[1], time.perf_counter())
    timings: list[Timing] = []
    errors: Counter[str] = Counter()
    start = time.perf_counter()

    async def send_in_turn() -> None:
        for offset, body in requests:
            # At a fixed rate, the wait for a free connection counts, or an overload would hide itself.
            arrival = start + offset if workload.rate else time.perf_counter()
            await asyncio.sleep(arrival - time.perf_counter())
            try:
                timings.append(await _time(client, workload, body, min(arrival, time.perf_counter())))
            except RequestError as error:
                errors[describe(error)] += 1
            on_done()

    await asyncio.gather(*(send_in_turn() for _ in range(min(workload.concurrency, workload.requests))))
    return summarize(workload, timings, errors, time.perf_counter() - start)


def _requests(workload: Workload) -> Iterator[tuple[float, dict[str, Any]]]:
    """The warm-up and then each request, with the second at which it arrives."""
    rng, arrivals = random.Random(workload.seed), random.Random(f"arrivals {workload.seed}")
    prefix = random_text(rng, workload.shared_prefix)
    offset = 0.0
    for number in range(workload.requests + 1):
        prompt = prefix + random_text(rng, workload.prompt_tokens - workload.shared_prefix)
        body = prompt_fields(prompt, workload.logprobs, workload.chat) | {
            "model": workload.model,
            "max_tokens": workload.max_tokens,
            "temperature": workload.temperature,
            "seed": rng.randrange(2**31),
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        yield offset, {key: value for key, value in (body | workload.extra).items() if value is not None}
        if workload.rate and number:
            offset += arrivals.expovariate(workload.rate)


async def _time(client: Client, workload: Workload, body: dict[str, Any], arrival: float) -> Timing:
    timing = Timing([], 0.0, None)
    problem: str | None = "the stream ended without a finish_reason"
    error = None
    async for chunk in client.stream(route(workload.chat), body, Chunk):
        now = time.perf_counter() - arrival
        error = error or chunk.error
        timing.usage = chunk.usage or timing.usage
        for choice in chunk.choices or ():
            if choice.has_text or (choice.finish_reason and not timing.chunks):
                timing.chunks.append(now)
            if choice.finish_reason:
                problem = "the server aborted the request" if choice.finish_reason == "abort" else None
    if error or problem:
        raise RequestError(error_message(error or problem), status=200)
    timing.end = time.perf_counter() - arrival
    return timing


def summarize(workload: Workload, timings: list[Timing], errors: dict[str, int], seconds: float) -> Report:
    prompt_tokens = sum(timing.usage.prompt_tokens for timing in timings if timing.usage)
    output_tokens = sum(timing.output_tokens for timing in timings)
    return Report(
        workload=workload,
        completed=len(timings),
        failed=sum(errors.values()),
        errors=dict(errors),
        seconds=seconds,
        counted_by="usage" if all(timing.usage for timing in timings) else "chunks",
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        requests_per_second=len(timings) / seconds,
        prompt_tokens_per_second=prompt_tokens / seconds,
        output_tokens_per_second=output_tokens / seconds,
        time_to_first_token_ms=_spread([timing.chunks[0] for timing in timings]),
        inter_token_latency_ms=_spread([b - a for timing in timings for a, b in pairwise(timing.chunks)]),
        time_per_output_token_ms=_spread(
            [(t.end - t.chunks[0]) / (t.output_tokens - 1) for t in timings if t.output_tokens > 1]
        ),
        end_to_end_latency_ms=_spread([timing.end for timing in timings]),
    )


def _spread(seconds: list[float]) -> Spread | None:
    if not seconds:
        return None
    milliseconds = np.array(seconds) * 1000
    return Spread(float(milliseconds.mean()), *np.percentile(milliseconds, [50, 90, 99, 100]).tolist())


def show(report: Report) -> None:
    print(f"{report.completed} requests in {report.seconds:.2f} s, {report.failed} failed")
    rates = f"{report.requests_per_second:.2f} requests/s, {report.output_tokens_per_second:.1f} output"
    if report.counted_by == "usage":
        print(f"{rates} tokens/s, {report.prompt_tokens_per_second:.1f} prompt tokens/s")
    else:
        print(f"{rates} chunks/s (the server reports no token counts)")
    spreads = {
        "time to first token": report.time_to_first_token_ms,
        "inter-token latency": report.inter_token_latency_ms,
        "time per output token": report.time_per_output_token_ms,
        "end-to-end latency": report.end_to_end_latency_ms,
    }
    columns = Spread.__struct_fields__
    print_table(
        ["ms", *columns],
        (
            [name, *(f"{getattr(spread, column):.1f}" if spread else "-" for column in columns)]
            for name, spread in spreads.items()
        ),
    )
    for message, count in Counter(report.errors).most_common(5):
        print(f"{count} failed: {message}")
