"""How time and memory grow with the prompt, the number of clients and the model.

python -m benchmarks.serving.growth [--model NAME] [--large]
"""

from typing import Annotated, NamedTuple

import typer
from logitline_worker.model.weights import load_weights

from benchmarks.serving.load import seconds_for, worker_megabytes
from logitline.config import DEFAULT_MODEL
from logitline_worker.backends.cpu.backend import CpuBackend
from logitline_worker.backends.cpu.cache import page_bytes
from logitline_worker.checkpoint.checkpoint import Checkpoint
from logitline_worker.scheduling.pages import pages_for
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


def operations(sizes, load):
    """Counting every layer in full for every position."""
    queries = sizes.heads * sizes.head_size
    width = 2 * queries + 2 * sizes.kv_heads * sizes.head_size + 3 * sizes.intermediate_size
    layer = 2 * load.positions * sizes.hidden_size * width + 2 * load.positions**2 * queries
    head = 2 * (load.positions if load.echo else load.output) * sizes.hidden_size * sizes.vocabulary
    return load.clients * (len(sizes.windows) * layer + head)


def weight_bytes(checkpoint):
    """Of one copy, as a worker stores it."""
    weights = load_weights(checkpoint, CpuBackend(1, print), range(len(checkpoint.architecture.windows)))
    matrices = [getattr(layer, name) for layer in weights.layers for name in ("qkv", "output", "up", "down")]
    matrices += filter(None, [weights.embedding, weights.positions, weights.head])
    return sum({id(array): array.nbytes for matrix in matrices for array in matrix.weights.arrays}.values())


def main(
    model: str = DEFAULT_MODEL,
    large: Annotated[bool, typer.Option(help="Lighter loads, for a model of billions of weights.")] = False,
):
    checkpoint = Checkpoint(model, print)
    sizes, weights = checkpoint.architecture, weight_bytes(checkpoint) / 1e6
    with serve({"model": model, "replicas": [{"speculation": False}]}) as server:
        idle = worker_megabytes(server, "VmRSS")
        print(f"idle: worker {idle} MB, of which {weights:.0f} are weights")
        for load in LARGE_MODEL_LOADS if large else LOADS:
            clients, prompt, output, echo = load
            server.call("/flush_cache", {})
            seconds = seconds_for(server, clients, prompt, output, temperature=0.7, logprobs=5, echo=echo)
            peak = worker_megabytes(server)
            kv = clients * pages_for(load.positions) * page_bytes(sizes.cache_shape) / 1e6
            print(
                f"{clients} x ({prompt}{' echoed' * echo} + {output}): {seconds:.1f} s, "
                f"{clients * prompt / seconds:.0f} prompt and {clients * output / seconds:.1f} output tok/s,"
                f" {operations(sizes, load) / seconds / 1e9:.0f} GFLOP/s,"
                f" peak {peak} MB: {kv:.0f} of KV, {peak - weights - kv:.0f} beyond weights and KV"
            )


if __name__ == "__main__":
    typer.run(main)
