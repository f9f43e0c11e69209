"""How long streams stand still for an update that keeps them, beside the time that their context takes.

python -m benchmarks.serving.updates [--model FOLDER]
"""

import json
import statistics
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import typer

from benchmarks.serving.load import fresh_prompt, seconds_for
from logitline.config import DEFAULT_MODEL
from tests.support.server import serve

STREAMS = 4


def follow(server, prompt, flowing, enough):
    """When each chunk came."""
    body = {
        "prompt": fresh_prompt(prompt),
        "max_tokens": 4096,
        "ignore_eos": True,
        "stream": True,
        "logprobs": 0,
    }
    request = urllib.request.Request(
        server.url + "/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    arrivals = []
    with urllib.request.urlopen(request) as response:
        for line in response:
            if line.startswith(b"data: {"):
                arrivals.append(time.perf_counter())
                if len(arrivals) == 8:
                    flowing.wait()
                if enough.is_set():
                    return arrivals


def one_update(server, model, prompt):
    flowing, enough = threading.Barrier(STREAMS + 1), threading.Event()
    with ThreadPoolExecutor(STREAMS) as pool:
        streams = [pool.submit(follow, server, prompt, flowing, enough) for _ in range(STREAMS)]
        flowing.wait()
        time.sleep(1)
        start = time.perf_counter()
        status, reply = server.call("/update_weights_from_disk", {"model_path": model, "keep_requests": True})
        assert status == 200, reply
        switched = time.perf_counter()
        seconds_for(server, 1, 1, 1)  # which waits behind the kept ones
        enough.set()
        arrivals = [stream.result() for stream in streams]
    gaps = [[(end, end - begin) for begin, end in pairwise(own) if end > start] for own in arrivals]
    pause = max(gap for own in gaps for _, gap in own)
    reading = [gap for own in gaps for end, gap in own if end < switched]
    context = prompt + round(statistics.mean(sum(at < switched for at in own) for own in arrivals))
    server.call("/flush_cache", {})
    again = seconds_for(server, STREAMS, context, 1)
    print(
        f"update {switched - start:.1f} s, with gaps of p50 {statistics.median(reading):.2f} s and at most "
        f"{max(reading):.2f} s; pause {pause:.2f} s, of which {STREAMS} x {context} tokens take {again:.2f} s"
    )


def main(model: str = DEFAULT_MODEL, prompt: int = 128, rounds: int = 3):
    with serve({"model": model}) as server:
        seconds_for(server, STREAMS, prompt, 1)
        for _ in range(rounds):
            one_update(server, model, prompt)


if __name__ == "__main__":
    typer.run(main)
