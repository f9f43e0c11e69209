"""How time and memory grow with the prompt, the number of clients and the model.

python -m benchmarks.serving.growth [--model NAME] [--large]
"""

from typing import Annotated, NamedTuple

import typer

from benchmarks.kernels import packed_bytes
from benchmarks.serving.load import seconds_for, worker_megabytes
from logitline.config import DEFAULT_MODEL
from logitline_worker.backends.cpu.backend import CpuBackend
from logitline_worker.backends.cpu.program import Holdings
from logitline_worker.backends.cpu.weights import stored_bytes
from logitline_worker.checkpoint.checkpoint import Checkpoint
from logitline_worker.graph.ops import Attend, Experts, Linear
from logitline_worker.graph.state import pages_for
from logitline_worker.models.registry import build, read_family
from tests.support.server import serve


class Load(NamedTuple):
    clients: int
    prompt: int
    output: int
    echo: bool = False

    @property
    def positions(self):
        return self.prompt + self.output - 1


# In order of their KV, so that each peak holds that load's KV. Logits, once touched, stay in later peaks.
LOADS = [Load(1, 1000, 1), Load(16, 32, 32), Load(1, 2000, 1, True), Load(1, 8000, 1), Load(160, 32, 32)]
LARGE_MODEL_LOADS = [Load(1, 8, 64), Load(1, 512, 1), Load(1, 512, 1, True), Load(16, 8, 32)]


def operations(graph, load):
    """Of the products and attention, counting every layer in full for every position."""
    ops = [node.op for node in graph.nodes]
    *matrices, head = (op.weight.size for op in ops if isinstance(op, Linear))
    for op in ops:
        if isinstance(op, Experts):
            matrices.append((op.up.size + op.down.size) // op.up.shape[0] * op.route.width // 2)
    queries = sum(op.width for op in ops if isinstance(op, Attend))
    layers = 2 * load.positions * sum(matrices) + 2 * load.positions**2 * queries
    return load.clients * (layers + 2 * (load.positions if load.echo else load.output) * head)


def weight_bytes(backend, graph):
    """Of one copy, as a worker stores it. Matrices are packed to see; the rest is estimated."""
    holdings = Holdings(backend.kernels, backend.team, cache=None, context=0)
    return sum(
        packed_bytes(holdings.panels(weight)) if len(weight.shape) == 2 else stored_bytes(weight)
        for weight in graph.weights
    )


def main(
    model: str = DEFAULT_MODEL,
    large: Annotated[bool, typer.Option(help="Lighter loads, for a model of billions of weights.")] = False,
):
    checkpoint, backend = Checkpoint(model, print), CpuBackend(1, print)
    decoder = read_family(checkpoint.config)
    with checkpoint.tensors(decoder.tensor_name) as tensors:
        graph = build(decoder, tensors)
        weights = weight_bytes(backend, graph) / 1e6
    page_bytes = backend.bytes_of(backend.prepare(graph).layout).pages
    with serve({"model": model, "replicas": [{"speculation": False}]}) as server:
        idle = worker_megabytes(server, "VmRSS")
        print(f"idle: worker {idle} MB, of which {weights:.0f} are weights")
        for load in LARGE_MODEL_LOADS if large else LOADS:
            clients, prompt, output, echo = load
            server.call("/flush_cache", {})
            seconds = seconds_for(server, clients, prompt, output, temperature=0.7, logprobs=5, echo=echo)
            peak = worker_megabytes(server)
            kv = clients * pages_for(load.positions) * page_bytes / 1e6
            print(
                f"{clients} x ({prompt}{' echoed' * echo} + {output}): {seconds:.1f} s, "
                f"{clients * prompt / seconds:.0f} prompt and {clients * output / seconds:.1f} output tok/s,"
                f" {operations(graph, load) / seconds / 1e9:.0f} GFLOP/s,"
                f" peak {peak} MB: {kv:.0f} of KV, {peak - weights - kv:.0f} beyond weights and KV"
            )


if __name__ == "__main__":
    typer.run(main)
