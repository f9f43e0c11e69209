"""The milliseconds of CPU time that Python takes for a decode step of a whole worker, with no kernel run.

python -m benchmarks.step [--device cuda] [--sequences N] [--context N] [--logprobs N] [--family TYPE]

The worker and its back end are the real ones, and `cuda` needs no GPU. A GPU waits for most of this time.
"""

import random
import statistics
import tempfile
import time
from types import SimpleNamespace
from typing import Annotated

import torch
import typer

from logitline_protocol.lines import Begin, Params
from logitline_worker.engine.collector import settle_collector
from tests.support.tiny_model import VOCABULARY, write_tiny_model
from tests.support.worker import cpu_backend, make_worker

ROUNDS, STEPS = 15, 32


def without_kernels(device):
    if device == "cpu":
        backend = cpu_backend()
        backend.team.run = lambda tasks: None
        backend.attended = 2**31  # or long sequences would take turns
        return backend
    from logitline_worker.backends.cuda import backend, launch

    backend.open_device = lambda *_: SimpleNamespace(
        place=torch.device("cpu"),
        architecture="none",
        programs=1,
        free_bytes=lambda: 1 << 40,
        record=lambda launches: lambda: None,
    )
    launch.Launch.__call__ = lambda self: None
    backend.CudaBackend.trial_tokens = 0
    return backend.CudaBackend("cuda", None, print)


def decoding_worker(model, backend, sequences, context, logprobs):
    """Its sequences share no page, and reach the ends of their pages in different steps."""
    rng, new = random.Random(0), ROUNDS * STEPS + 8
    room = sequences * (context + new + 96)
    worker = make_worker(model, backend, slots=sequences, kv_tokens=room, step_tokens=context + 32)
    prompts = [rng.choices(range(VOCABULARY), k=context + slot % 32) for slot in range(sequences)]
    for slot, prompt in enumerate(prompts):
        worker.begin(Begin(slot, 1, prompt, Params()))
    while worker.busy:
        worker.step()
    for slot, prompt in enumerate(prompts):
        worker.begin(
            Begin(slot, new, prompt, Params(seed=slot, top_p=0.9, stop_ids=(1, 2), logprobs=logprobs))
        )
    worker.step()
    assert worker.status().running == sequences
    return worker


def milliseconds(worker):
    """A mean, so that it includes the garbage collector's time and the steps that fill a page."""
    start = time.process_time()
    for _ in range(STEPS):
        worker.step()
    return 1000 * (time.process_time() - start) / STEPS


def main(
    device: str = "cuda",
    sequences: Annotated[list[int] | None, typer.Option(show_default="64 and 256")] = None,
    context: Annotated[list[int] | None, typer.Option(show_default="200, 2000 and 16000")] = None,
    logprobs: int | None = None,
    family: str = "llama",
):
    torch.set_num_threads(1)
    backend, contexts = without_kernels(device), context or [200, 2000, 16_000]
    settle_collector()
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_model(folder, family, max_position_embeddings=max(contexts) + 1000)
        for count in sequences or [64, 256]:
            workers = [decoding_worker(model, backend, count, length, logprobs) for length in contexts]
            rounds = [list(map(milliseconds, workers)) for _ in range(ROUNDS)]
            for length, taken in zip(contexts, zip(*rounds, strict=True), strict=True):
                figures = f"median {statistics.median(taken):6.2f} ms a step, least {min(taken):6.2f}"
                print(f"{count:4} sequences of {length:6} tokens: {figures}", flush=True)


if __name__ == "__main__":
    typer.run(main)
