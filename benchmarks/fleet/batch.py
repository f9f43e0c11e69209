"""How busy `logitline batch` keeps a fleet, beside `logitline bench` on the same server.

python -m benchmarks.fleet.batch

The engines are fake, and every step takes the same time, so tokens a second count the slots that are busy.
`bench` has replies of one length. `batch` gets those too, and then uneven ones, where a client that waits for
its oldest row leaves slots idle. Both run in this process, so that starting Python is not timed.
"""

import asyncio
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import typer

from logitline.tools import bench
from logitline.tools.batch.rows import Options
from logitline.tools.batch.run import run_batch
from logitline.tools.client import connect
from logitline.tools.completions import random_text
from logitline.tools.files.layout import Layout
from tests.support.server import fake_engines, serve

PROMPT_TOKENS, REPLY_TOKENS, LONG_TOKENS = 32, 16, 200


async def bench_rate(url, rows, concurrency):
    async with connect(url) as client:
        workload = bench.Workload(
            model=await client.first_model(),
            requests=rows,
            concurrency=concurrency,
            prompt_tokens=PROMPT_TOKENS,
            max_tokens=REPLY_TOKENS,
            seed=random.getrandbits(31),
        )
        return (await bench.run(client, workload)).output_tokens_per_second


async def batch_rate(url, lengths, concurrency):
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        with source.open("w") as file:
            for number, length in enumerate(lengths):
                prompt = random_text(random.Random(), PROMPT_TOKENS)
                body = {"prompt": prompt, "max_tokens": length, "ignore_eos": True}
                print(
                    json.dumps({"custom_id": str(number), "url": "/v1/completions", "body": body}), file=file
                )
        start = time.perf_counter()
        bad = await run_batch(
            [source], target, connect(url), Options(), layout=Layout(), concurrency=concurrency, patience=0
        )
        assert not bad
        return sum(lengths) / (time.perf_counter() - start)


def main(replicas: int = 2, slots: int = 16, step: float = 0.03, rows: int = 1024, rounds: int = 3):
    lanes = replicas * slots
    even = [REPLY_TOKENS] * rows
    # None of the last rows is long: a fleet idles while such a row ends, whatever the client does.
    uneven = [LONG_TOKENS if at % 32 == 0 and at < rows // 2 else REPLY_TOKENS for at in range(rows)]
    runs = {
        "bench": lambda url, concurrency: bench_rate(url, rows, concurrency),
        "batch": lambda url, concurrency: batch_rate(url, even, concurrency),
        "batch, uneven": lambda url, concurrency: batch_rate(url, uneven, concurrency),
    }
    with serve(
        {"replicas": [fake_engines("--slots", slots, "--step-delay", step, count=replicas)]}
    ) as server:
        for concurrency in lanes, 128:
            rates = {name: [] for name in runs}
            for _ in range(rounds):
                for name, run in runs.items():
                    rates[name].append(asyncio.run(run(server.url, concurrency)))
            peer = statistics.median(rates["bench"])
            for name, found in rates.items():
                rate = statistics.median(found)
                print(
                    f"concurrency {concurrency}, {name}: {rate:.0f} tokens/s, "
                    f"{rate * step / lanes:.0%} of the slots, {rate / peer:.2f} of bench",
                    flush=True,
                )


if __name__ == "__main__":
    typer.run(main)
