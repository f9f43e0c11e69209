"""Time the CUDA back end beside stock torch, on random weights of Qwen3-8B's shape.

python -m benchmarks.gpu.speed decode|prefill|selection [--layers N] [--dtype TYPE] [--device cuda:N]
"""

import gc
from typing import Literal

import torch
import typer
from msgspec.structs import replace

from benchmarks.gpu.check import MISSED_GOAL
from benchmarks.gpu.random_model import INTERPRETED, SIZES, compile_with_cache, random_graph
from benchmarks.gpu.stock import StockModel
from benchmarks.gpu.timing import HEADER, Figure, Load, measure_peak, race
from logitline_protocol.lines import Params
from logitline_protocol.options import exit_on_setup_error
from logitline_worker.backends.cuda.backend import CudaBackend
from logitline_worker.backends.interface import PageCopy, Span
from logitline_worker.graph.ops import Linear
from logitline_worker.graph.state import PAGE_SIZE, pages_for
from logitline_worker.progress import report
from logitline_worker.sampling.pick import Draw, Pick, Report
from logitline_worker.sampling.selection import build_table
from logitline_worker.scheduling.sequence import page_table

# Sequences, and cached positions of each.
DECODE_SHAPES = [(2, 5)] if INTERPRETED else [(1, 1024), (1, 8192), (8, 1024), (32, 512), (128, 256)]
PREFILL_LENGTHS = [5] if INTERPRETED else [256, 2048, 8192]
SELECT_SHAPE = (2, 200) if INTERPRETED else (256, 131_072)
DECODE_GOAL, SELECT_GOAL, SELECT_MIB_GOAL = 1.15, 1.0, 0.3
# Rounding moves 16-bit logits by a few hundredths of their size, and a wrong kernel by all of it.
_MOST_DISAGREEMENT = 0.15


class Rivals:
    """Both models, with caches for `batch` sequences that go one token past a prompt of `length`."""

    def __init__(self, backend, decoder, graph, batch, length):
        self._backend, self._decoder, self._batch, self._length = backend, decoder, batch, length
        pages, place = pages_for(length + 1), backend.device.place
        rows = max(batch, min(length, backend.step_tokens))
        self._model, self._cache = compile_with_cache(backend, graph, batch * pages, rows, length + 1)
        self._stock = StockModel(decoder, graph, batch, length + 1)
        self._matrices = [node.op.weight.size for node in graph.nodes if isinstance(node.op, Linear)]
        self._prompt = torch.randint(decoder.vocab_size, (1, length), device=place)
        self._tokens = torch.randint(decoder.vocab_size, (batch, 1), device=place)
        self._ids = self._prompt[0].tolist()
        self._tables = [page_table(range(n * pages, (n + 1) * pages)) for n in range(batch)]

    def prefill(self, repeats):
        length = self._length
        times = self._race(self._compute_prompt, lambda: self._stock.logits(self._prompt, 0), repeats)
        load = self._load(rows=length, logits=1, cached=length, pairs=length * length / 2)
        return Figure(f"prefill, {length} tokens", *times, load)

    def decode(self, repeats):
        batch, length, tables, stock = self._batch, self._length, self._tables, self._stock
        self._compute_prompt()
        stock.logits(self._prompt, 0)
        pairs = [pair for table in tables[1:] for pair in zip(tables[0], table, strict=True)]
        self._cache.copy([PageCopy(*pair, PAGE_SIZE) for pair in pairs])
        stock.kv[:, :, 1:] = stock.kv[:, :, :1].clone()
        spans = [Span(length, *each) for each in zip(self._tokens.tolist(), tables, strict=True)]

        def step():
            self._model.extend(spans)
            return self._model.read(spans)[:batch]

        times = self._race(step, lambda: stock.logits(self._tokens, length), repeats)
        load = self._load(rows=batch, logits=batch, cached=batch * length, pairs=batch * length)
        return Figure(f"decode, {batch} x {length} positions", *times, load, DECODE_GOAL)

    def _compute_prompt(self):
        ids, table, step = self._ids, self._tables[0], self._backend.step_tokens
        for start in range(0, len(ids), step):
            self._model.extend([Span(start, ids[start : start + step], table)])
        return self._model.read([Span(len(ids) - 1, ids[-1:], table)])[:1]

    def _race(self, ours, stock, repeats):
        """Both sides use CUDA graphs."""
        expected = stock()[:, -1].float()
        disagreement = ((ours() - expected).norm() / expected.norm()).item()
        if not disagreement < _MOST_DISAGREEMENT:
            raise SystemExit(f"the models' logits differ by {disagreement:.0%}, so their times mean nothing")
        return race(self._backend, ours, self._backend.device.record([stock]), repeats=repeats)

    def _load(self, rows, logits, cached, pairs):
        """`pairs` are those of a query and a key."""
        decoder, (*body, head) = self._decoder, self._matrices
        per_head = 2 * decoder.num_hidden_layers * decoder.head_size  # a key and a value in each layer
        values = sum(body) + head + cached * decoder.kv_heads * per_head
        products = rows * sum(body) + logits * head + pairs * decoder.num_attention_heads * per_head
        return Load(values * self._backend.dtype.itemsize, 2 * products)


def model_figures(part, backend, layers, repeats):
    decoder = replace(SIZES, num_hidden_layers=layers)
    graph = random_graph(decoder, backend)
    for batch, length in DECODE_SHAPES if part == "decode" else [(1, length) for length in PREFILL_LENGTHS]:
        rivals = Rivals(backend, decoder, graph, batch, length)
        yield rivals.decode(repeats) if part == "decode" else rivals.prefill(max(repeats // 10, 1))
        del rivals
        gc.collect()  # before the next caches are made


def selection_figures(backend, repeats):
    """Both sides bring their results to the host. Also returns the call for the top 3."""
    rows, vocabulary = SELECT_SHAPE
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
    shape, load = f"{rows} x {vocabulary} logits", Load(logits.nbytes, 0)
    return top, [
        Figure(f"top 3, {shape}", *race(backend, top, stock_top, repeats=repeats), load, SELECT_GOAL),
        Figure(f"top-p draw, {shape}", *race(backend, top_p, stock_top_p, repeats=repeats), load),
    ]


def allocated_mib(work):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def main(
    part: Literal["decode", "prefill", "selection"],
    layers: int = SIZES.num_hidden_layers,
    dtype: str = "bfloat16",
    device: str = "cuda",
    repeats: int = 1 if INTERPRETED else 50,
):
    with exit_on_setup_error():
        backend = CudaBackend(device, dtype, report)
        peak, missed = measure_peak(backend), False
        print(f"{backend.identity}; at best {peak.bytes / 1e9:.0f} GB/s and {peak.flops / 1e12:.0f} TFLOP/s")
        if part == "selection":
            top, figures = selection_figures(backend, repeats)
            if not INTERPRETED:
                missed = (memory := allocated_mib(top)) >= SELECT_MIB_GOAL
                verdict = f"goal {SELECT_MIB_GOAL} MiB {'MISSED' if missed else 'met'}"
                print(f"top 3 allocates {memory:.3f} MiB  {verdict}")
        else:
            print(f"{layers} layers")
            figures = model_figures(part, backend, layers, repeats)
        print(HEADER)
        for figure in figures:
            print(figure.line(peak))
            missed |= figure.missed
    raise typer.Exit(MISSED_GOAL if missed else 0)


if __name__ == "__main__":
    typer.run(main)
