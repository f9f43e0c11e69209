"""How time and memory grow with the prompt, the number of clients and the model.

python -m benchmarks.serving.growth [--model NAME | --random-qwen]
"""

import tempfile

import typer

from benchmarks.serving.load import seconds_for, worker_megabytes
from logitline.config import DEFAULT_MODEL
from logitline_worker.model.checkpoint import Checkpoint
from tests.support.server import serve
from tests.support.tiny_model import write_tiny_model

QWEN_1_5B = {
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
    "use_sliding_window": False,
}
# Clients, prompt tokens, output tokens. They come in order of their KV, so each figure is the load's own.
LOADS = [(1, 1000, 1), (16, 32, 32), (1, 8000, 1), (160, 32, 32)]
LARGE_MODEL_LOADS = [(1, 8, 64), (1, 512, 1), (16, 8, 32)]


def operations(sizes, prompt, output):
    """Of one request, counting every layer in full for every position."""
    positions, queries = prompt + output - 1, sizes.heads * sizes.head_size
    width = 2 * queries + 2 * sizes.kv_heads * sizes.head_size + 3 * sizes.intermediate_size
    layer = 2 * positions * sizes.hidden_size * width + 2 * positions**2 * queries
    return len(sizes.windows) * layer + 2 * output * sizes.hidden_size * sizes.vocabulary


def measure(model, loads):
    sizes = Checkpoint(model, print).architecture
    with serve({"model": model, "replicas": [{"speculation": False}]}) as server:
        print(f"idle: worker {worker_megabytes(server, 'VmRSS')} MB")
        for clients, prompt, output in loads:
            server.call("/flush_cache", {})
            seconds = seconds_for(server, clients, prompt, output, temperature=0.7, logprobs=5)
            print(
                f"{clients} x ({prompt} + {output}): {seconds:.1f} s, "
                f"{clients * prompt / seconds:.0f} prompt and {clients * output / seconds:.1f} output tok/s,"
                f" {clients * operations(sizes, prompt, output) / seconds / 1e9:.0f} GFLOP/s,"
                f" worker {worker_megabytes(server, 'VmRSS')} MB"
            )


def main(model: str = DEFAULT_MODEL, random_qwen: bool = False):
    if not random_qwen:
        return measure(model, LOADS)
    with tempfile.TemporaryDirectory() as folder:
        return measure(str(write_tiny_model(folder, "qwen2", **QWEN_1_5B)), LARGE_MODEL_LOADS)


if __name__ == "__main__":
    typer.run(main)
