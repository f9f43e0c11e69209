"""What adapters cost in the `batch` workload: 16 requests of 128 + 128 tokens, with the top 5 logprobs.

python -m benchmarks.adapters [--against CHECKOUT] [--threads N]

Each case is a worker in a process of its own. They take turns after every few steps, because a machine's
speed drifts. `--against` adds the plain case from another checkout of this project, to compare with.
On one thread, the time is that thread's own, which other programs disturb less.
"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import typer

from logitline.config import DEFAULT_MODEL
from logitline_protocol.lines import Begin, Params
from logitline_protocol.machine import usable_threads
from tests.support.worker import cpu_backend, make_worker

REQUESTS, TOKENS, STEPS_A_TURN = 16, 128, 8
HERE = Path(__file__).parents[1]


def take_turns(model, threads, *folders):
    """A line with a seed starts a batch, an empty one goes on. The answer: the seconds, and if it is busy."""
    worker, digests = make_worker(model, cpu_backend(int(threads)), kv_tokens=8192), []
    clock = time.thread_time if threads == "1" else time.perf_counter
    for folder in folders:
        worker.attach(adapter := worker.read_adapter(folder))
        digests.append(adapter.digest)
    for line in sys.stdin:
        for slot in range(REQUESTS) if line.strip() else ():
            prompt = random.Random(f"{line} {slot}").choices(range(1000, 30000), k=TOKENS)
            chosen = {"adapter": digests[slot % len(digests)]} if digests else {}
            worker.begin(Begin(slot, TOKENS, prompt, Params(logprobs=5, seed=slot, **chosen)))
        start = clock()
        for _ in range(STEPS_A_TURN):
            if worker.busy:
                worker.step()
        print("turn", clock() - start, int(worker.busy), flush=True)


class Case:
    def __init__(self, model, threads, folders=(), checkout=HERE):
        paths = os.pathsep.join(str(checkout / part) for part in ("", "protocol", "router", "worker"))
        program = f"import runpy, sys; runpy.run_path({__file__!r})['take_turns'](*sys.argv[1:])"
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", program, model, str(threads), *folders],
            env=os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.turn("")

    def turn(self, line):
        print(line, file=self.process.stdin, flush=True)
        _, seconds, busy = next(each for each in self.process.stdout if each.startswith("turn")).split()
        return float(seconds), busy == "1"


def batch_seconds(cases, seed):
    seconds, busy, line = dict.fromkeys(cases, 0.0), list(cases), seed
    while busy:
        for name in random.sample(busy, len(busy)):
            taken, goes_on = cases[name].turn(line)
            seconds[name] += taken
            if not goes_on:
                busy.remove(name)
        line = ""
    return seconds


def main(
    model: str = DEFAULT_MODEL, rank: int = 16, rounds: int = 3, threads: int = 0, against: Path | None = None
):
    from tests.support.adapters import write_adapter  # which another checkout may lack

    case_with = partial(Case, model, threads or usable_threads())
    with tempfile.TemporaryDirectory() as folder:
        cases = {"other checkout": case_with(checkout=against.resolve())} if against else {}
        cases["no adapter"] = case_with()
        for kind in "bfloat16", "float32":
            options = {"rank": rank, "dtype": getattr(torch, kind), "strength": 0.05}
            paths = [write_adapter(f"{folder}/{kind}-{n}", model, seed=n, **options) for n in range(REQUESTS)]
            cases[f"{REQUESTS} in {kind}"] = case_with(paths)
        cases["1 in float32"] = case_with(paths[:1])
    runs = [batch_seconds(cases, seed) for seed in range(rounds)]
    first = next(iter(cases))
    for name, case in cases.items():
        case.process.communicate()
        rate = REQUESTS * TOKENS / statistics.median(run[name] for run in runs)
        ratios = sorted(run[name] / run[first] for run in runs)
        spread = f"{ratios[0]:.3f} to {ratios[-1]:.3f}"
        print(f"{name:16} {rate:6.0f} tok/s, {statistics.median(ratios):.3f} times the time ({spread})")


if __name__ == "__main__":
    typer.run(main)
