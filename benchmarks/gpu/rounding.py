"""Each compute type's error in logprobs against stock torch in float32, beside stock torch's in that type.

python -m benchmarks.gpu.rounding

The weights are random and of Qwen3-8B's shape, so nothing is downloaded. error.py does this for a real model.
"""

import gc

import torch
import typer
from msgspec.structs import replace

from benchmarks.gpu.random_model import INTERPRETED, SIZES, compile_with_cache, random_graph
from benchmarks.gpu.stock import StockModel
from logitline_protocol.options import exit_on_setup_error
from logitline_worker.backends.cuda.backend import CudaBackend
from logitline_worker.backends.interface import Span
from logitline_worker.graph.state import pages_for
from logitline_worker.progress import report

LAYERS, LENGTH, SCORED = (2, 12, 4) if INTERPRETED else (4, 2400, 128)
# Ours keeps more in float32 than stock torch does, so a larger error is a fault. The second is for float32.
MOST_RATIO, LEAST_ALLOWED = 1.5, 1e-4


def errors(backend):
    """Ours and stock torch's, of every token at the last positions of a prompt."""
    decoder, pages = replace(SIZES, num_hidden_layers=LAYERS), range(pages_for(LENGTH))
    graph = random_graph(decoder, backend)
    prompt = torch.randint(decoder.vocab_size, (1, LENGTH), device=backend.device.place)
    expected, stock = (
        StockModel(decoder, graph, 1, LENGTH, dtype).logits(prompt, 0, SCORED)[0].float().log_softmax(-1)
        for dtype in (torch.float32, backend.dtype)
    )
    model, _ = compile_with_cache(backend, graph, len(pages), LENGTH, LENGTH)
    ids = prompt[0].tolist()
    model.extend([Span(0, ids, pages)])
    ours = model.read([Span(LENGTH - SCORED, ids[-SCORED:], pages)])[:SCORED].log_softmax(-1)
    return (ours - expected).abs(), (stock - expected).abs()


def main(device: str = "cuda"):
    print(f"{LAYERS} layers, the last {SCORED} of {LENGTH} positions; mean and largest error, in nats")
    verdicts = []
    for dtype in "bfloat16", "float16", "float32":
        with exit_on_setup_error():
            ours, stock = errors(CudaBackend(device, dtype, report))
        gc.collect()  # a graph refers to itself, and holds the weights
        verdicts.append(bool(ours.mean() <= max(MOST_RATIO * stock.mean(), LEAST_ALLOWED)))
        figures = (f"{each.mean():.1e} {each.max():.1e}" for each in (ours, stock))
        print(
            "{:9} logitline {}   stock torch {}".format(dtype, *figures) + "   TOO LARGE" * (not verdicts[-1])
        )
    raise typer.Exit(int(not all(verdicts)))


if __name__ == "__main__":
    typer.run(main)
