"""Time a hybrid's own CPU kernels at Qwen3.5-0.8B's shape, each over all the layers that have it.

python -m benchmarks.delta [--threads N] [--rounds N]
"""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import typer

from logitline_worker.backends.cpu.backend import CpuBackend
from logitline_worker.backends.interface import Capacity, Carry, Span
from logitline_worker.graph import ops
from logitline_worker.graph.rotary import Rotary
from logitline_worker.graph.state import KeyValues, Recurrence, pages_for
from logitline_worker.graph.values import apply
from logitline_worker.progress import report
from tests.support.graphs import TOKENS, Maker

HEADS, HEAD_SIZE, TAPS = 16, 128, 4
COLUMNS, STATE = 3 * HEADS * HEAD_SIZE, HEADS * HEAD_SIZE**2
QUERIES, KEYS, ATTENTION_HEAD = 8 * 256, 2 * 256, 256
STEPS = (1, 264), (16, 1)  # sequences, and the rows of each
LENGTH = 1024  # of a sequence after the step


class Layer(NamedTuple):
    name: str
    count: int
    build: Callable
    operations: int  # for a row
    row_bytes: int
    sequence_bytes: int  # of the cache, read and written


def convolution(make, x, number):
    apply(ops.Convolve(x[0], make.weight(COLUMNS, TAPS), Recurrence(number, (TAPS - 1) * COLUMNS)))


def delta_rule(make, x, number):
    inputs = (*x[0].split(*[COLUMNS // 3] * 3), *x[1].split(HEADS, HEADS))
    rates = make.weight(HEADS, mean=1), make.weight(HEADS, mean=-4)
    apply(ops.DeltaRule(*inputs, *rates, HEAD_SIZE, Recurrence(number, STATE)))


def attention(make, x, number):
    queries, keys, values, _ = x[0].split(QUERIES, KEYS, KEYS, COLUMNS - QUERIES - 2 * KEYS)
    rotary = Rotary(ATTENTION_HEAD, tuple(np.logspace(0, -7, ATTENTION_HEAD // 8)), 1.0)
    state = KeyValues(number, KEYS // ATTENTION_HEAD, ATTENTION_HEAD)

    def changed(heads):
        normed = apply(ops.Norm(heads, ATTENTION_HEAD, 1e-6, make.weight(ATTENTION_HEAD, mean=1)))
        return apply(ops.Rotate(normed, rotary))

    apply(ops.Store(changed(keys), values, state))
    apply(ops.Attend(changed(queries), state, ATTENTION_HEAD**-0.5))


def layers(rows):
    seen = LENGTH - rows // 2
    return [
        Layer("convolution", 18, convolution, 2 * TAPS * COLUMNS, 8 * COLUMNS, 8 * (TAPS - 1) * COLUMNS),
        Layer("delta rule", 18, delta_rule, 7 * STATE, 4 * COLUMNS * 4 // 3, 8 * STATE),
        Layer(
            f"attention at {LENGTH}",
            6,
            attention,
            4 * QUERIES * seen,
            8 * (QUERIES + KEYS),
            8 * KEYS * LENGTH,
        ),
    ]


def stepper(backend, build, count, sequences, rows):
    make = Maker()
    x = make.input(COLUMNS), make.input(2 * HEADS)
    for number in range(count):
        build(make, x, number)
    # A step stops at the last op that writes to the cache.
    apply(ops.Convolve(x[1], make.weight(2 * HEADS, 2), Recurrence(count, 2 * HEADS)))
    passes, pages = backend.prepare(make.graph), pages_for(LENGTH)
    cache = backend.cache(passes.layout, Capacity(sequences * pages, 0, sequences))
    for units in cache.units.values():
        units[:] = np.random.default_rng(0).standard_normal(units.shape[1], np.float32)
    model = backend.compile(passes, cache, sequences * rows, LENGTH, lambda share: None)
    ids = [row % TOKENS for row in range(rows)]
    spans = [
        Span(LENGTH - rows, ids, range(n * pages, (n + 1) * pages), carry=Carry(n, n, rows))
        for n in range(sequences)
    ]
    return lambda: model.extend(spans)


def best_seconds(step, rounds, clock):
    best = math.inf
    for _ in range(rounds):
        start = clock()
        step()
        best = min(best, clock() - start)
    return best


def main(threads: int = 1, rounds: int = 15):
    backend, clock = CpuBackend(threads, report), time.thread_time if threads == 1 else time.perf_counter
    for sequences, rows in STEPS:
        positions = sequences * rows
        inputs = best_seconds(stepper(backend, None, 0, sequences, rows), rounds, clock)
        for layer in layers(rows):
            step = stepper(backend, layer.build, layer.count, sequences, rows)
            seconds = best_seconds(step, rounds, clock) - inputs
            moved = layer.count * (positions * layer.row_bytes + sequences * layer.sequence_bytes)
            operations = layer.count * positions * layer.operations
            print(
                f"{layer.name:18} {sequences:2} x {rows:3} rows"
                f" {seconds / positions * 1e6:7.0f} us a position"
                f" {operations / seconds / 1e9:6.1f} GFLOP/s"
                f" {moved / seconds / 1e9:5.1f} GB/s"
            )


if __name__ == "__main__":
    typer.run(main)
