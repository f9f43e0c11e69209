"""Time the CPU kernels on a model's real weights, beside this machine's memory bandwidth and FMA peak.

python -m benchmarks.kernels [--model NAME] [--dtype int16] [--threads N]
"""

import math
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import typer
from numba import njit

from logitline_protocol.lines import Params
from logitline_worker.backends.cpu import simd
from logitline_worker.backends.cpu.backend import CpuBackend
from logitline_worker.backends.cpu.host import WIDE_REGISTERS
from logitline_worker.backends.cpu.integers.strips import Strips
from logitline_worker.backends.cpu.memory import address, allocate
from logitline_worker.backends.cpu.model import RECORDERS
from logitline_worker.backends.cpu.ops.attention import tile_rows
from logitline_worker.backends.cpu.program import Program
from logitline_worker.backends.fusion import AttendHeads, HeadChanges, Matmul
from logitline_worker.backends.interface import Capacity, Span
from logitline_worker.checkpoint.checkpoint import Checkpoint
from logitline_worker.graph.state import pages_for
from logitline_worker.models.registry import build, read_family
from logitline_worker.progress import report
from logitline_worker.sampling.pick import Draw, Pick, Report
from logitline_worker.sampling.selection import select

ROUNDS = 7
ROWS, PAGES, CONTEXT = 264, 256, 8000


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


def packed_bytes(panels):
    if isinstance(panels, Strips):
        return sum(part.nbytes for part in panels.memory)
    return sum(field.nbytes for field in panels.fields.values() if isinstance(field, np.ndarray))


def program_of(holdings, nodes):
    """These nodes alone. Inputs of one width share a buffer of random numbers, and outputs another."""
    graph, homes, first = nodes[0].out.graph, {}, {}
    for op, out in nodes:
        for value in *op.inputs, out:
            kind = graph.nodes[value.base].out.width, value is out
            homes.setdefault(value.base, first.setdefault(kind, value.base))
    program = Program(holdings, ROWS, homes, tile_rows(op for op, _ in nodes))
    for op, out in nodes:
        RECORDERS[type(op)](program, op, out)
        program[op.inputs[0]].normal_()
    return program


def matmuls(holdings, nodes):
    """Without their sums onto the residual stream, which would grow from round to round."""
    nodes = [node._replace(op=replace(node.op, onto=None)) for node in nodes if isinstance(node.op, Matmul)]
    program = program_of(holdings, nodes)
    stored = sum(packed_bytes(holdings.panels(op.weight, gated=op.gated)) for op, _ in nodes)
    count = sum(op.weight.size for op, _ in nodes)
    print(f"{8 * stored / count:.2f} bits a weight")
    for rows in 1, 4, 16, 64, ROWS:
        action = partial(program.run, [Span(0, [0] * rows, [0] * pages_for(ROWS))])
        yield Case(f"all matmuls, {rows} rows", action, stored, 2 * count * rows)


def attention(holdings, nodes):
    """Every layer that attends, as if it had no window, and without changes to its queries."""
    nodes = [
        node._replace(op=replace(node.op, window=0, changes=HeadChanges()))
        for node in nodes
        if isinstance(node.op, AttendHeads)
    ]
    program = program_of(holdings, nodes)
    for units in holdings.cache.units.values():
        units[:] = np.random.default_rng(0).standard_normal(units.shape[1:], np.float32)
    keys = sum(op.state.heads * op.state.head_size for op, _ in nodes)
    queries = sum(op.queries.width for op, _ in nodes)
    for sequences, rows, length in (8, 1, 1024), (1, ROWS, 1024), (1, ROWS, CONTEXT):
        tables = [range(n * pages_for(length), (n + 1) * pages_for(length)) for n in range(sequences)]
        action = partial(program.run, [Span(length - rows, [0] * rows, table, table) for table in tables])
        work = sequences * sum(range(length - rows + 1, length + 1)) * 4 * queries
        yield Case(
            f"attention, {sequences} x {rows} rows at {length}", action, sequences * length * 8 * keys, work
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


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", dtype: str = "float32", threads: int = os.cpu_count()
):
    backend, checkpoint = CpuBackend(threads, report, dtype), Checkpoint(model, report)
    decoder = read_family(checkpoint.config)
    with checkpoint.tensors(decoder.tensor_name) as weights:
        passes = backend.prepare(build(decoder, weights))
        cache = backend.cache(passes.layout, Capacity(PAGES, PAGES))
        holdings, nodes = backend.holdings(passes, cache, CONTEXT), passes.extend + passes.read
        kernels = [
            *matmuls(holdings, nodes),
            *attention(holdings, nodes),
            *selection(backend, decoder.vocab_size),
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
