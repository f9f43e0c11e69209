"""Small graphs over random weights, and a way to run one on any back end."""

import torch

from logitline_worker.backends.interface import FRESH, Capacity, Carry, Span
from logitline_worker.graph.ops import Embed
from logitline_worker.graph.state import pages_for
from logitline_worker.graph.values import Graph
from logitline_worker.graph.weight import Weight

TOKENS = 50


def given(values):
    return Weight(tuple(values.shape), 8 * values.element_size(), lambda: values)


class Maker:
    """A graph in the making."""

    def __init__(self, seed=0):
        self.graph, self.generator = Graph(), torch.Generator().manual_seed(seed)

    def weight(self, *shape, scale=None, mean=0.0, dtype=torch.bfloat16):
        scale = (shape[-1] ** -0.5 if len(shape) > 1 else 0.5) if scale is None else scale
        return given((torch.randn(shape, generator=self.generator) * scale + mean).to(dtype))

    def input(self, width, scale=1.0):
        return self.graph.add(Embed(self.weight(TOKENS, width, scale=scale, dtype=torch.float32)))


def compiled(backend, graph, rows, context, sequences=1):
    passes, pages = backend.prepare(graph), sequences * pages_for(context)
    cache = backend.cache(passes.layout, Capacity(pages, pages, 2 * sequences))
    return backend.compile(passes, cache, rows, context, lambda share: None)


def run_graph(backend, graph, sequences, chunk=None):
    """The last value at each position of each sequence. They are extended together, a chunk at a time."""
    longest = max(map(len, sequences))
    chunk, each = chunk or longest, pages_for(longest)
    model = compiled(backend, graph, chunk * len(sequences), longest, len(sequences))
    # Backwards, and unlike each other, so that a kernel which ignores a table is caught.
    tables = [list(range((n + 1) * each - 1, n * each - 1, -1)) for n in range(len(sequences))]
    for step, start in enumerate(range(0, longest, chunk)):
        spans = []
        for n, (tokens, pages) in enumerate(zip(sequences, tables, strict=True)):
            if part := tokens[start : start + chunk]:
                source, target = 2 * n + step // 2 % 2, 2 * n + (step + 1) // 2 % 2
                spans.append(
                    Span(start, part, pages, pages[::-1], Carry(source if step else FRESH, target, len(part)))
                )
        model.extend(spans)
    results = []
    for tokens, pages in zip(sequences, tables, strict=True):
        parts = [
            Span(at, tokens[at : at + model.read_rows], pages)
            for at in range(0, len(tokens), model.read_rows)
        ]
        results.append(torch.cat([model.read([span])[: len(span.tokens)].cpu().clone() for span in parts]))
    return results
