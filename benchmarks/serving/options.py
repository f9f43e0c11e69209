"""What logprobs, seeded sampling and top-p add to 16 requests of 128 + 128 tokens.

python -m benchmarks.serving.options

The differences are smaller than the noise of such a run. So they are timed on a server whose model has
the same vocabulary and almost no weights, where little else takes time, and then set against a real run.
"""

import statistics
import tempfile

import typer

from benchmarks.serving.load import seconds_for
from logitline.config import DEFAULT_MODEL
from tests.support.server import serve
from tests.support.tiny_model import write_tiny_model

SAMPLED = {"temperature": 0.7}
COMPARISONS = {
    "top-5 logprobs against none": (SAMPLED | {"logprobs": 5}, SAMPLED),
    "seeded sampling against greedy": (SAMPLED, {"temperature": 0}),
    "top-p 0.9 against plain sampling": (SAMPLED | {"top_p": 0.9}, SAMPLED),
}


def batch_seconds(server, options):
    return seconds_for(server, 16, 128, 128, **options)


def main(model: str = DEFAULT_MODEL, vocabulary: int = 49152, rounds: int = 9):
    with serve({"model": model}) as server:
        whole = min(batch_seconds(server, SAMPLED) for _ in range(2))
    print(f"the batch takes {whole:.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        write_tiny_model(folder, vocab_size=vocabulary, hidden_size=32, num_hidden_layers=1)
        with serve({"model": folder}) as server:
            for name, (options, base) in COMPARISONS.items():
                added = statistics.median(
                    batch_seconds(server, options) - batch_seconds(server, base) for _ in range(rounds)
                )
                print(f"{name}: {added * 1e3:+.0f} ms, {added / whole:.1%} of the batch")


if __name__ == "__main__":
    typer.run(main)
