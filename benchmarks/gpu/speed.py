"""Time the CUDA back end beside stock torch, on random weights of Qwen3-8B's shape. Exits 1 on a missed goal.

python -m benchmarks.gpu.speed [--layers N] [--dtype TYPE] [--device cuda:N]
"""

import statistics
import time
from typing import NamedTuple

import torch
import typer
from msgspec.structs import replace

from benchmarks.gpu.random_model import QWEN3_8B, compile_with_cache, random_graph
from benchmarks.gpu.stock import StockModel
from logitline_protocol.lines import Params
from logitline_protocol.options import exit_on_setup_error
from logitline_worker.backends.cuda.backend import CudaBackend
from logitline_worker.backends.interface import PageCopy, Span
from logitline_worker.graph.state import PAGE_SIZE, pages_for
from logitline_worker.progress import report
from logitline_worker.sampling.pick import Draw, Pick, Report
from logitline_worker.sampling.selection import build_table

DECODE_SHAPES = ((1, 1024), (1, 8192), (8, 1024), (32, 512))  # sequences, and cached positions of each
SELECT_SHAPE = (256, 131_072)
DECODE_GOAL, SELECT_GOAL, SELECT_MIB_GOAL = 1.15, 1.0, 0.3
# Rounding moves 16-bit logits by a few hundredths of their size, and a wrong kernel by all of it.
_MOST_DISAGREEMENT = 0.15


class Figure(NamedTuple):
    name: str
    ours: float  # seconds
    stock: float
    goal: float | None = None  # for their ratio

    @property
    def missed(self):
        return self.goal is not None and self.ours > self.goal * self.stock

    def __str__(self):
        verdict = "" if self.goal is None else f"  goal {self.goal:.2f}x {'MISSED' if self.missed else 'met'}"
        times = f"{self.ours * 1e3:9.3f} ms {self.stock * 1e3:9.3f} ms"
        return f"{self.name:36} {times} {self.ours / self.stock:7.2f}x{verdict}"


def race(backend, ours, stock, repeats):
    """Median seconds until each has finished on the device. They take turns, after one untimed round."""
    times = ([], [])
    synchronize = torch.get_device_module(backend.device.place).synchronize
    synchronize()
    for _ in range(1 + repeats):
        for work, taken in zip((ours, stock), times, strict=True):
            started = time.perf_counter()
            work()
            synchronize()
            taken.append(time.perf_counter() - started)
    return [statistics.median(taken[1:]) for taken in times]


def model_figures(backend, decoder, graph, batch, length, repeats):
    """A prompt of `length`, then a decode step for `batch` copies of it. Both sides use CUDA graphs."""
    place, pages = backend.device.place, pages_for(length + 1)
    model, cache = compile_with_cache(backend, graph, batch * pages, backend.step_tokens, length + 1)
    stock = StockModel(decoder, graph, batch, length + 1)
    prompt, tokens = (
        torch.randint(decoder.vocab_size, shape, device=place) for shape in ((1, length), (batch, 1))
    )
    ids, tables = prompt[0].tolist(), [list(range(n * pages, (n + 1) * pages)) for n in range(batch)]

    def prefill():
        for start in range(0, length, backend.step_tokens):
            model.extend([Span(start, ids[start : start + backend.step_tokens], tables[0])])
        model.read([Span(length - 1, ids[-1:], tables[0])])

    stock_prefill = backend.device.record([lambda: stock.logits(prompt, 0)])
    prefill_times = race(backend, prefill, stock_prefill, max(repeats // 10, 1))
    cache.copy(
        [PageCopy(*pair, PAGE_SIZE) for table in tables[1:] for pair in zip(tables[0], table, strict=True)]
    )
    stock.kv[:, :, 1:] = stock.kv[:, :, :1].clone()
    spans = [Span(length, token, table) for token, table in zip(tokens.tolist(), tables, strict=True)]

    def decode():
        model.extend(spans)
        return model.read(spans)[:batch]

    expected = stock.logits(tokens, length).float()
    disagreement = ((decode() - expected).norm() / expected.norm()).item()
    if not disagreement < _MOST_DISAGREEMENT:
        raise SystemExit(f"the two models' logits differ by {disagreement:.0%}, so their times mean nothing")
    decode_times = race(
        backend, decode, backend.device.record([lambda: stock.logits(tokens, length)]), repeats
    )
    return [
        Figure(f"prefill, {length} tokens", *prefill_times),
        Figure(f"decode, {batch} x {length} positions", *decode_times, DECODE_GOAL),
    ]


def selection_figures(backend, rows, vocabulary, repeats):
    """Both sides bring their results to the host. Also returns the call for the top 3."""
    logits = backend.buffer(rows, vocabulary).normal_(std=3)

    def selecting(picks):
        table = build_table(picks, range(rows))
        return lambda: backend.collect([backend.select(logits, table)])[0]

    def stock_top():
        return [part.cpu() for part in logits.log_softmax(-1).topk(3)]

    def stock_top_p():
        probabilities, ids = logits.softmax(-1).sort(descending=True)
        probabilities *= probabilities.cumsum(-1) - probabilities < 0.9
        return ids.gather(1, probabilities.multinomial(1)).cpu()

    top = selecting([Pick(0, Report("raw", 3, ()))] * rows)
    top_p = selecting([Pick(Draw(Params(top_p=0.9), row), None) for row in range(rows)])
    best = torch.from_numpy(top().top["logprob"].copy()).view(rows, 3)
    torch.testing.assert_close(best, stock_top()[0], atol=1e-4, rtol=0)
    return top, [
        Figure(f"top 3, {rows} x {vocabulary} logits", *race(backend, top, stock_top, repeats), SELECT_GOAL),
        Figure(f"top-p draw, {rows} x {vocabulary} logits", *race(backend, top_p, stock_top_p, repeats)),
    ]


def allocated_mib(work):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def main(
    layers: int = QWEN3_8B.num_hidden_layers, dtype: str = "bfloat16", device: str = "cuda", repeats: int = 50
):
    with exit_on_setup_error():
        backend = CudaBackend(device, dtype, report)
        print(
            f"{torch.cuda.get_device_name()}, {backend.identity}, torch {torch.__version__}, {layers} layers"
        )
        top, figures = selection_figures(backend, *SELECT_SHAPE, repeats)
        memory = allocated_mib(top)
        decoder = replace(QWEN3_8B, num_hidden_layers=layers)
        graph = random_graph(decoder, backend)
        for batch, length in DECODE_SHAPES:
            figures += model_figures(backend, decoder, graph, batch, length, repeats)
    print(f"{'':36} {'logitline':>12} {'stock torch':>12}", *figures, sep="\n")
    fits = memory < SELECT_MIB_GOAL
    print(f"top 3 allocates {memory:.3f} MiB  goal {SELECT_MIB_GOAL} MiB {'met' if fits else 'MISSED'}")
    raise typer.Exit(int(not fits or any(figure.missed for figure in figures)))


if __name__ == "__main__":
    typer.run(main)
