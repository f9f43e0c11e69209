"""Time the CPU kernels on a model's real weights, beside this machine's memory bandwidth and FMA peak.

python benchmarks/kernels.py [MODEL] [--threads N]
"""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numba import njit

from logitline_protocol.lines import Params
from logitline_worker.kernels.cpu import simd
from logitline_worker.kernels.cpu.backend import CpuBackend
from logitline_worker.kernels.cpu.host import WIDE_REGISTERS
from logitline_worker.kernels.cpu.memory import address, allocate
from logitline_worker.kernels.interface import Attention, Span
from logitline_worker.model.checkpoint import Checkpoint
from logitline_worker.model.weights import load_weights
from logitline_worker.progress import report
from logitline_worker.sampling.pick import Draw, Pick, Report
from logitline_worker.sampling.selection import select
from logitline_worker.scheduling.pages import pages_for

ROUNDS = 7


def best_seconds(action):
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)


@njit(nogil=True)
def read_memory(start, size, distance):
    total = simd.splat_int(0)
    for place in range(start, start + size, 64):
        simd.prefetch(place + distance)
        total = total | simd.load(simd.int32s(place))
    return simd.lane_count(total)


@njit(nogil=True)
def chain_fmas(x, count):
    """As many independent chains as keep both FMA units busy and still fit the registers."""
    a, b, c, d = simd.splat(x), simd.splat(x + 1), simd.splat(x + 2), simd.splat(x + 3)
    e, f, g, h = simd.splat(x + 4), simd.splat(x + 5), simd.splat(x + 6), simd.splat(x + 7)
    for _ in range(count):
        a, b, c = simd.fma(x, x, a), simd.fma(x, x, b), simd.fma(x, x, c)
        d, e, f = simd.fma(x, x, d), simd.fma(x, x, e), simd.fma(x, x, f)
        if WIDE_REGISTERS:
            g, h = simd.fma(x, x, g), simd.fma(x, x, h)
    return simd.lane_sum(a + b + c + d + e + f + g + h)


def machine_limits(threads):
    """Bytes a second, at the best prefetch distance, and floating-point operations a second."""
    size, count = 256 << 20, 20_000_000
    blocks = [allocate((size,), np.uint8, huge=True) for _ in range(threads)]
    for block in blocks:
        block[:] = 1
    with ThreadPoolExecutor(threads) as pool:
        reading = min(
            best_seconds(
                lambda n=n: list(pool.map(lambda block: read_memory(address(block), size, n), blocks))
            )
            for n in (0, 1024, 2048, 4096, 8192)
        )
        computing = best_seconds(lambda: list(pool.map(lambda _: chain_fmas(0.5, count), blocks)))
    return threads * size / reading, threads * count * (
        8 if WIDE_REGISTERS else 6
    ) * 2 * simd.LANES / computing


def time_matmuls(backend, cache, weights, show):
    matrices = [getattr(layer, name) for layer in weights.layers for name in ("qkv", "output", "up", "down")]
    matrices.append(weights.head)
    sizes = [(matrix.weights.fields[1], matrix.weights.panels * 32) for matrix in matrices]
    stored = sum(array.nbytes for matrix in matrices for array in matrix.weights.arrays)
    count = sum(inputs * outputs for inputs, outputs in sizes)
    print(f"{8 * stored / count:.2f} bits a weight")
    program = backend.program(cache, 264)
    buffers = {size: [backend.buffer(264, width).fill_(0.5) for width in size] for size in set(sizes)}
    for matrix, size in zip(matrices, sizes, strict=True):
        program.matmul(buffers[size][0], matrix, buffers[size][1])
    for rows in 1, 2, 4, 8, 16, 32, 64, 264:
        seconds = best_seconds(lambda rows=rows: program.run([Span(0, [0] * rows, [0] * 9)]))
        show(f"all matmuls, {rows} rows", seconds, stored, 2 * count * rows)


def time_attention(backend, cache, show):
    shape = cache.shape
    queries = shape.heads * shape.head_size
    qkv, out = backend.buffer(264, queries).normal_(), backend.buffer(264, queries)
    program = backend.program(cache, 264)
    for layer in range(shape.layers):
        program.attend(qkv, Attention(layer, 0, None, None, None), out)
    cache.kv[:] = np.random.default_rng(0).standard_normal(cache.kv.shape[1:], np.float32)
    for sequences, rows, length in (16, 1, 192), (8, 1, 1024), (1, 264, 1024), (1, 264, 8000):
        pages = pages_for(length)
        spans = [Span(length - rows, [0] * rows, range(n * pages, (n + 1) * pages)) for n in range(sequences)]
        read = sequences * length * shape.layers * 8 * shape.kv_heads * shape.head_size
        work = sequences * sum(range(length - rows + 1, length + 1)) * shape.layers * 4 * queries
        seconds = best_seconds(lambda spans=spans: program.run(spans))
        show(f"attention, {sequences} x {rows} rows at {length}", seconds, read, work)


def time_selection(backend, vocabulary, show):
    rows = 64
    logits = backend.buffer(rows, vocabulary).normal_(std=3)
    cases = {
        "greedy": Pick(Draw(Params(), 1), None, 0),
        "seeded draw": Pick(Draw(Params(), 1), None, 0.7),
        "draw with top-p": Pick(Draw(Params(top_p=0.9), 1), None, 0.7),
        "draw with top-k": Pick(Draw(Params(top_k=50), 1), None, 0.7),
        "top 5 logprobs": Pick(0, Report("raw", 5, ())),
        "top 100 logprobs": Pick(0, Report("raw", 100, ())),
    }
    for name, pick in cases.items():
        seconds = best_seconds(lambda pick=pick: select(backend, logits, [pick] * rows))
        show(f"{name}, {rows} rows", seconds, 4 * rows * vocabulary, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    args = parser.parse_args()
    bandwidth, peak = machine_limits(args.threads)
    print(f"memory {bandwidth / 1e9:.1f} GB/s, FMA peak {peak / 1e9:.0f} GFLOP/s")

    def show(name, seconds, size, operations):
        memory, arithmetic = size / seconds, operations / seconds
        print(
            f"{name:36} {seconds * 1e3:8.2f} ms {memory / 1e9:6.1f} GB/s ({memory / bandwidth:4.0%})"
            f" {arithmetic / 1e9:6.1f} GFLOP/s ({arithmetic / peak:4.0%})"
        )

    backend, checkpoint = CpuBackend(args.threads, report), Checkpoint(args.model, report)
    architecture = checkpoint.architecture
    weights = load_weights(checkpoint, backend, range(len(architecture.windows)))
    cache = backend.cache(architecture.cache_shape, 256)
    time_matmuls(backend, cache, weights, show)
    time_attention(backend, cache, show)
    time_selection(backend, architecture.vocabulary, show)


if __name__ == "__main__":
    main()
