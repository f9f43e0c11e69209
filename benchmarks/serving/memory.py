"""What logprobs cost in memory, and how long a start takes.

python -m benchmarks.serving.memory
"""

import os
import tempfile
import time
import tracemalloc

import typer

from benchmarks.serving.load import forget_peak, memory_bytes, seconds_for, worker_megabytes
from logitline.config import DEFAULT_MODEL
from logitline_protocol.lines import Params
from logitline_worker.backends.cpu.backend import CpuBackend
from logitline_worker.sampling.pick import Draw, Pick, Report
from logitline_worker.sampling.selection import build_table
from tests.support.server import serve

ROWS, VOCABULARY = 256, 131_072


def selection():
    """The kernel has no allocator, so numpy's traced arrays are all; the resident peak checks that."""
    backend = CpuBackend(os.cpu_count(), print)
    logits = backend.buffer(ROWS, VOCABULARY).normal_(std=3)
    for top in 3, 100:
        for mode in "raw", "scaled", "processed":
            picks = [Pick(Draw(Params(top_p=0.9), row), Report(mode, top, ()), 0.7) for row in range(ROWS)]
            forget_peak("self")
            resident = memory_bytes("self", "VmRSS")
            tracemalloc.start()
            backend.select(logits, build_table(picks, range(ROWS)))
            traced = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            grown = memory_bytes("self", "VmHWM") - resident
            print(f"top {top}, {mode}: {traced / 2**20:.2f} MiB allocated, resident +{grown / 2**20:.2f} MiB")


def scoring(model):
    """The first server also compiles the kernels into an empty cache, which the second then finds."""
    with tempfile.TemporaryDirectory() as cache:
        homes = {
            "XDG_CACHE_HOME": cache,
            "HF_HOME": os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface")),
        }
        for kernels, options in ("cold", None), ("warm", {}), ("warm", {"echo": True, "logprobs": 5}):
            start = time.perf_counter()
            with serve({"model": model}, env=homes) as server:
                print(f"ready with a {kernels} kernel cache in {time.perf_counter() - start:.1f} s,", end=" ")
                print(f"worker {worker_megabytes(server, 'VmRSS')} MB, peak {worker_megabytes(server)} MB")
                if options is not None:
                    seconds_for(server, 8, 2000, 1, **options)
                    print(
                        f"eight 2,000-token prompts with {options}: worker peak {worker_megabytes(server)} MB"
                    )


def main(model: str = DEFAULT_MODEL):
    selection()
    scoring(model)


if __name__ == "__main__":
    typer.run(main)
