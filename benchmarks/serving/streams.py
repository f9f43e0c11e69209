"""One stream with and without speculation, and the gaps in streams while long prompts arrive.

python -m benchmarks.serving.streams
"""

import json
import statistics
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import typer

from benchmarks.serving.load import complete, fresh_prompt, seconds_for
from logitline.config import DEFAULT_MODEL
from tests.support.server import serve

PASSAGE = (
    "The ferry leaves the north pier at seven and reaches the island shortly before nine. Passengers with "
    "bicycles board first, through the lower gate. In winter the cafe on the upper deck stays closed, and "
    "the afternoon crossing runs only when the wind is below forty knots. Tickets bought on board cost two "
    "pounds more than those from the harbour office, which opens half an hour before each departure."
)
TASKS = {
    "copying": {"prompt": f"Draft:\n{PASSAGE}\n\nFinal copy:\nThe ferry leaves", "temperature": 0},
    "free text": {"prompt": "Once upon a time, in a village by the sea,", "temperature": 0.8, "seed": 1},
}


def speculation(drafting, plain):
    for name, task in TASKS.items():
        body = task | {"max_tokens": 80, "logprobs": 5}
        seconds, replies = {drafting: [], plain: []}, []
        # The first round fills the prefix cache, so the others time generation alone.
        for server in [drafting, plain] * 6:
            start = time.perf_counter()
            replies.append(complete(server, body)["choices"])
            seconds[server].append(time.perf_counter() - start)
        assert all(reply == replies[0] for reply in replies)
        fast, slow = (80 / statistics.median(times[1:]) for times in seconds.values())
        print(f"{name}: {fast:.0f} tok/s with speculation, {slow:.0f} without, {fast / slow:.2f}x")


def gaps_of_a_stream(server):
    body = {"prompt": fresh_prompt(16), "max_tokens": 100, "ignore_eos": True, "stream": True, "logprobs": 5}
    request = urllib.request.Request(
        server.url + "/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request) as response:
        arrivals = [time.perf_counter() for line in response if line.startswith(b"data: {")]
    return [later - earlier for earlier, later in pairwise(arrivals)]


def mixed_load(server):
    for prompts in 0, 2:
        with ThreadPoolExecutor(4) as pool:
            streams = [pool.submit(gaps_of_a_stream, server) for _ in range(4)]
            time.sleep(0.3)
            if prompts:
                seconds_for(server, prompts, 2000, 1)
            gaps = 1e3 * np.concatenate([stream.result() for stream in streams])
        p50, p99 = np.percentile(gaps, [50, 99])
        print(f"4 streams beside {prompts} prompts of 2,000 tokens: gaps p50 {p50:.0f} ms, p99 {p99:.0f} ms")


def main(model: str = DEFAULT_MODEL):
    with serve({"model": model}) as drafting:
        with serve({"model": model, "replicas": [{"speculation": False}]}) as plain:
            speculation(drafting, plain)
        mixed_load(drafting)


if __name__ == "__main__":
    typer.run(main)
