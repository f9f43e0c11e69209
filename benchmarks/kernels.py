"""Time the CPU kernels on a model's real weights, beside this machine's memory bandwidth and FMA peak.

python -m benchmarks.kernels [--model NAME] [--threads N]
"""

import math
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import typer
from logitline_worker.model.weights import load_weights
from numba import njit

from logitline_protocol.lines import Params
from logitline_worker.backends.cpu import simd
from logitline_worker.backends.cpu.backend import CpuBackend
from logitline_worker.backends.cpu.host import WIDE_REGISTERS
from logitline_worker.backends.cpu.memory import address, allocate
from logitline_worker.backends.interface import Attention, Span
from logitline_worker.checkpoint.checkpoint import Checkpoint
from logitline_worker.progress import report
from logitline_worker.sampling.pick import Draw, Pick, Report
from logitline_worker.sampling.selection import select
from logitline_worker.scheduling.pages import pages_for

ROUNDS = 7


class Case(NamedTuple):
    name: str
    action: Callable[[], object]
    size: int  # bytes that it has to read
    operations: int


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


def probes(pool, threads):
    """Plain reads of as much memory as a small model's weights, at several prefetch distances, and FMAs."""
    size, count = (192 << 20) // threads, 5_000_000
    blocks = [allocate((size,), np.uint8, huge=True) for _ in range(threads)]
    for block in blocks:
        block[:] = 1

    def on_all(function):
        return lambda: list(pool.map(function, blocks))

    for ahead in 0, 1024, 2048, 4096:
        yield Case(
            f"read {ahead}",
            on_all(lambda block, n=ahead: read_memory(address(block), size, n)),
            threads * size,
            0,
        )
    operations = threads * count * (8 if WIDE_REGISTERS else 6) * 2 * simd.LANES
    yield Case("fma", on_all(lambda _: chain_fmas(0.5, count)), 0, operations)


def matmuls(backend, cache, weights):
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
    for rows in 1, 4, 16, 64, 264:
        action = partial(program.run, [Span(0, [0] * rows, [0] * 9)])
        yield Case(f"all matmuls, {rows} rows", action, stored, 2 * count * rows)


def attention(backend, cache):
    shape = cache.shape
    queries = shape.heads * shape.head_size
    qkv, out = backend.buffer(264, queries).normal_(), backend.buffer(264, queries)
    program = backend.program(cache, 264)
    for layer in range(shape.layers):
        program.attend(qkv, Attention(layer, 0, None, None, None), out)
    cache.kv[:] = np.random.default_rng(0).standard_normal(cache.kv.shape[1:], np.float32)
    for sequences, rows, length in (8, 1, 1024), (1, 264, 1024), (1, 264, 8000):
        pages = pages_for(length)
        spans = [Span(length - rows, [0] * rows, range(n * pages, (n + 1) * pages)) for n in range(sequences)]
        read = sequences * length * shape.layers * 8 * shape.kv_heads * shape.head_size
        work = sequences * sum(range(length - rows + 1, length + 1)) * shape.layers * 4 * queries
        yield Case(
            f"attention, {sequences} x {rows} rows at {length}", partial(program.run, spans), read, work
        )


def selection(backend, vocabulary):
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
        yield Case(
            f"{name}, {rows} rows", partial(select, backend, logits, [pick] * rows), 4 * rows * vocabulary, 0
        )


def best_seconds(cases):
    """Rounds go over all cases, so that a noisy spell does not fall on one of them."""
    best = [math.inf] * len(cases)
    for _ in range(ROUNDS):
        for index, case in enumerate(cases):
            start = time.perf_counter()
            case.action()
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", threads: int = os.cpu_count()):
    backend, checkpoint = CpuBackend(threads, report), Checkpoint(model, report)
    architecture = checkpoint.architecture
    weights = load_weights(checkpoint, backend, range(len(architecture.windows)))
    cache = backend.cache(architecture.cache_shape, 256)
    kernels = [
        *matmuls(backend, cache, weights),
        *attention(backend, cache),
        *selection(backend, architecture.vocabulary),
    ]
    with ThreadPoolExecutor(threads) as pool:
        cases = [*kernels, *probes(pool, threads)]
        timed = list(zip(cases, best_seconds(cases), strict=True))
    bandwidth = max(case.size / seconds for case, seconds in timed[len(kernels) :])
    peak = max(case.operations / seconds for case, seconds in timed[len(kernels) :])
    print(f"memory {bandwidth / 1e9:.1f} GB/s, FMA peak {peak / 1e9:.0f} GFLOP/s")
    for case, seconds in timed[: len(kernels)]:
        memory, arithmetic = case.size / seconds, case.operations / seconds
        print(
            f"{case.name:36} {seconds * 1e3:8.2f} ms {memory / 1e9:6.1f} GB/s ({memory / bandwidth:4.0%})"
            f" {arithmetic / 1e9:6.1f} GFLOP/s ({arithmetic / peak:4.0%})"
        )


if __name__ == "__main__":
    typer.run(main)
