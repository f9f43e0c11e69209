"""Runs single ops of a graph on given inputs, with NaN wherever nothing was written."""

import torch

from logitline_worker.backends.cuda.holdings import Holdings, buffer
from logitline_worker.backends.cuda.passes import CudaLayout
from logitline_worker.backends.cuda.recorder import Recorder
from logitline_worker.backends.fusion import fuse
from logitline_worker.backends.interface import Capacity, Span
from logitline_worker.backends.reference import evaluate
from logitline_worker.graph import ops
from logitline_worker.graph.state import KeyValues
from logitline_worker.graph.values import Graph, apply
from logitline_worker.models.blocks import rotated
from logitline_worker.models.rope import Rope
from tests.support.graphs import given

TOLERANCES = {"float32": 2e-5, "float16": 5e-3, "bfloat16": 4e-2}
PAGES = [5, 2, 9, 0, 7, 11, 3, 10, 1, 8]


def normal(*shape, seed=0):
    """Values that every compute type holds."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return (values * 32).round().clamp(-127, 127) / 32


def span(start, end, pages=PAGES):
    return Span(start, [0] * (end - start), pages)


def known(values, graph=None):
    """A value that the reference takes from this table, at each position."""
    return (graph or Graph()).add(ops.Embed(given(values), "position"))


def norm(x, size, centred=False, seed=1):
    bias = given(normal(size, seed=seed + 1)) if centred else None
    return apply(ops.Norm(x, size, 1e-5, given(1 + normal(size, seed=seed) / 8), bias))


class Bench:
    def __init__(self, backend, states=(), stashed=()):
        """`stashed` has a width and a type for each."""
        widths, types = tuple(width for width, _ in stashed), tuple(dtype for _, dtype in stashed)
        layout = CudaLayout(states, widths, stashed_types=types)
        self.backend, self.cache = backend, backend.cache(layout, Capacity(12))
        self.cache.kv[:] = float("nan")

    def run(self, spans, record, contents, precise=()):
        """`record` is a list of nodes, or a function of the recorder.

        `contents` has each value's numbers, or None for an output. Returns what their buffers then hold.
        """
        backend, count = self.backend, sum(len(span.tokens) for span in spans)
        buffers = {}
        for value, numbers in contents.items():
            dtype = torch.float32 if value in precise else backend.dtype
            room = buffer(count + 3, value.width, dtype, backend.device.place)
            buffers[value.base] = room.fill_(float("nan"))
            if numbers is not None:
                room[:count] = numbers
        nodes = [] if callable(record) else record
        recorder = Recorder(Holdings(backend.device, backend.tiles, self.cache, 320), nodes, count, buffers)
        for node in nodes:
            recorder.record(node)
        if callable(record):
            record(recorder)
        recorder.program.run(spans)
        assert all(room[count:].isnan().all() for room in buffers.values()), "a kernel wrote past its rows"
        return [room[:count].float().cpu() for room in buffers.values()]

    def assert_right(self, found, graph, tokens, rows=slice(None)):
        tolerance = TOLERANCES[str(self.backend.dtype).removeprefix("torch.")]
        expected = evaluate(graph, tokens)[rows].float()
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


class AttentionBench(Bench):
    """The second of two layers, over a sequence whose queries, keys and values are the rows of `qkv`."""

    def __init__(self, backend, qkv, window=0, plain=False, shape=(6, 2, 48), stashed=()):
        heads, kv_heads, size = shape
        states = tuple(KeyValues(number, kv_heads, size) for number in range(2))
        super().__init__(backend, states, stashed)
        self.qkv, rotary = known(qkv), None if plain else Rope(rope_theta=1e4).rotary(size)
        self.queries, keys, values = self.qkv.split(heads * size, kv_heads * size, kv_heads * size)
        queries, keys = (
            (self.queries, keys) if plain else (norm(self.queries, size), norm(keys, size, seed=2))
        )
        apply(ops.Store(rotated(keys, rotary), values, states[1]))
        apply(ops.Attend(rotated(queries, rotary), states[1], size**-0.5, window))
        _, self._store, self._attend = fuse(self.qkv.graph)

    def store(self, spans, qkv):
        self.run(spans, [self._store], {self.qkv: qkv})

    def attend(self, spans, qkv):
        return self.run(spans, [self._attend], {self.qkv: qkv, self._attend.out: None})[1]

    def assert_attends(self, found, positions):
        self.assert_right(found, self.qkv.graph, [0] * (max(positions) + 1), positions)
