"""Cache hits under prefix routing and under least-loaded routing, on real workers.

python -m benchmarks.fleet.routing

The load is questions about a few long documents, asked in random order. The documents fit into the
workers' caches together, but not into one of them.
"""

import asyncio
import random
import time

import typer

from benchmarks.fleet.traffic import connect
from logitline.config import DEFAULT_MODEL
from tests.support.server import serve


async def ask(url, prompts, clients):
    cached = []

    async def client(session, queue):
        for prompt in queue:
            async with session.post("/v1/completions", json={"prompt": prompt, "max_tokens": 1}) as response:
                cached.append((await response.json())["usage"]["prompt_tokens_details"]["cached_tokens"])

    queue, start = iter(prompts), time.monotonic()
    async with connect(url) as session:
        await asyncio.gather(*(client(session, queue) for _ in range(clients)))
    return sum(cached) / sum(map(len, prompts)), len(prompts) / (time.monotonic() - start)


def main(
    model: str = DEFAULT_MODEL,
    replicas: int = 2,
    documents: int = 12,
    length: int = 256,
    requests: int = 150,
    clients: int = 4,
    seed: int = 0,
):
    rng = random.Random(seed)

    def text(tokens):
        return [rng.randrange(20, 250) for _ in range(tokens)]

    texts = [text(length) for _ in range(documents)]
    prompts = [rng.choice(texts) + text(16) for _ in range(requests)]
    workers = {
        "count": replicas,
        "context": 2 * length,
        "kv_tokens": documents * length * 3 // (2 * replicas),
    }
    for routing in "least_loaded", "prefix":
        with serve({"model": model, "fleet": {"routing": routing}, "replicas": [workers]}) as server:
            share, rate = asyncio.run(ask(server.url, prompts, clients))
            served = [replica["served"] for replica in server.serving()]
        print(f"{routing}: {share:.0%} of prompt tokens cached, {rate:.1f} requests/s, served {served}")


if __name__ == "__main__":
    typer.run(main)
