"""Time mixtures of experts with random weights, beside dense MLPs that do the same work.

python -m benchmarks.experts [--shape granite|gpt-oss] [--layers N] [--threads N] [--rows N ...]

A dense MLP is as wide as a row's chosen experts together, and in bfloat16. Bytes are those of the weights
that a step uses.
"""

import math
import os
import time
from functools import partial
from typing import Annotated, Literal, NamedTuple

import torch
import typer

from logitline_worker.backends.cpu.backend import CpuBackend
from logitline_worker.backends.cpu.weights import stored_bytes
from logitline_worker.backends.interface import Span
from logitline_worker.graph import ops
from logitline_worker.graph.state import KeyValues, pages_for
from logitline_worker.graph.values import Graph, apply
from logitline_worker.graph.weight import Mxfp4, Weight
from logitline_worker.progress import report
from tests.support.graphs import compiled, given

SILU = ops.Activation("silu")


class Shape(NamedTuple):
    hidden: int
    width: int
    experts: int
    chosen: int
    mxfp4: bool
    layers: int  # enough that a lone row's experts do not stay in the caches


SHAPES = {"granite": Shape(1024, 512, 32, 8, False, 6), "gpt-oss": Shape(2880, 2880, 32, 4, True, 2)}


def random_matrices(count, outputs, inputs, mxfp4):
    """Copies of one matrix, which the back end stores apart."""
    if not mxfp4:
        return given((torch.randn(outputs, inputs) * inputs**-0.5).bfloat16().expand(count, -1, -1))
    codes = torch.randint(256, (outputs, inputs // 32, 16), dtype=torch.uint8).expand(count, -1, -1, -1)
    scales = torch.randint(118, 121, (outputs, inputs // 32), dtype=torch.uint8).expand(count, -1, -1)
    return Weight((count, outputs, inputs), 4.25, lambda: Mxfp4(codes, scales))


def mixture(shape, x, logits):
    up = random_matrices(shape.experts, 2 * shape.width, shape.hidden, shape.mxfp4)
    down = random_matrices(shape.experts, shape.hidden, shape.width, shape.mxfp4)
    route = apply(ops.Route(x.graph.add(ops.Embed(given(logits))), shape.chosen, renormalized=True))
    return apply(ops.Experts(x, route, SILU, up, down))


def dense(shape, x, logits):
    def linear(x, outputs):
        one = random_matrices(shape.chosen, outputs // shape.chosen, x.width, mxfp4=False).read()
        return apply(ops.Linear(x, given(one.flatten(0, 1))))

    gates = apply(ops.Activate(linear(x, 2 * shape.chosen * shape.width), SILU, gated=True))
    return linear(gates, shape.hidden)


def model_of(backend, layer, shape, logits):
    graph, rows = Graph(), logits.shape[1]
    x = graph.add(ops.Embed(given(torch.randn(rows, shape.hidden))))
    for each in logits:
        x = x + layer(shape, apply(ops.Norm(x, shape.hidden, 1e-6)), each)
    # Only what comes before a store belongs to the pass that takes whole steps.
    head, _ = x.split(16, shape.hidden - 16)
    apply(ops.Store(head, head, KeyValues(0, 1, 16)))
    apply(ops.Norm(head, 16, 1e-6))
    return compiled(backend, graph, rows, rows)


def best_seconds(actions, rounds, clock):
    """Rounds go over all actions, so that a noisy spell does not fall on one of them."""
    best = [math.inf] * len(actions)
    for _ in range(rounds):
        for index, action in enumerate(actions):
            start = clock()
            action()
            best[index] = min(best[index], clock() - start)
    return best


def main(
    shape: Literal["granite", "gpt-oss"] = "granite",
    layers: int | None = None,
    threads: int = os.cpu_count(),
    rows: Annotated[list[int], typer.Option()] = (1, 16, 64, 264),
    rounds: int = 7,
):
    torch.manual_seed(0)
    sizes, backend = SHAPES[shape], CpuBackend(threads, report)
    logits = torch.randn(layers or sizes.layers, max(rows), sizes.experts)
    models = [model_of(backend, layer, sizes, logits) for layer in (mixture, dense)]
    pages = list(range(pages_for(max(rows))))
    steps = [[Span(0, list(range(count)), pages, pages)] for count in rows]
    actions = [partial(model.extend, spans) for spans in steps for model in models]
    seconds = iter(best_seconds(actions, rounds, time.thread_time if threads == 1 else time.perf_counter))

    expert = Weight((3, sizes.width, sizes.hidden), 4.25 if sizes.mxfp4 else 16, None)
    whole = Weight((len(logits), sizes.chosen, *expert.shape), 16, None)
    for count in rows:
        used = sum(len(each[:count].topk(sizes.chosen).indices.unique()) for each in logits)
        for name, size in ("experts", used * stored_bytes(expert)), ("dense", stored_bytes(whole)):
            taken = next(seconds)
            print(
                f"{name:8}{count:5} rows {taken / len(logits) * 1e3:9.2f} ms a layer"
                f" {size / taken / 1e9:6.1f} GB/s {2 * whole.size * count / taken / 1e9:6.1f} GFLOP/s"
            )


if __name__ == "__main__":
    typer.run(main)
