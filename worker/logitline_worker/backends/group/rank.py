"""What every rank does with rank 0's messages, on its own back end. Rank 0 obeys them too."""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from logitline_worker.backends.group import messages
from logitline_worker.backends.group.ops import Peers
from logitline_worker.backends.group.share import Numbers, Share, own_deltas
from logitline_worker.backends.interface import Backend, Capacity, Carry, PageCopy, Span
from logitline_worker.graph.adapters import Delta, Site
from logitline_worker.graph.values import Graph

# A share of a matrix is copied on its way, and glibc would keep those copies' memory: a third of the share.
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda slack: None)


class Rank:
    def __init__(self, backend: Backend, peers: Peers) -> None:
        self.backend, self.peers = backend, peers
        self.held: dict[int, Any] = {}  # models, caches and adapters
        self._sites: Sequence[Site] = ()
        self._outputs: dict[int, Numbers] = {}

    def measure(self, graph: Graph) -> int:
        backend, share = self.backend, Share(graph, self.peers).graph
        room = backend.cache_bytes(share)
        wholes, owns = (backend.bytes_of(backend.prepare(each).layout) for each in (graph, share))
        return min(room * whole // own for whole, own in zip(wholes, owns, strict=True) if own)

    def compile(self, order: messages.Compile, graph: Graph, progress: Callable[[float], None]) -> str:
        """Gives the whole model's fingerprint, by this rank's files."""
        assert graph.origin
        backend, share = self.backend, Share(graph, self.peers)
        passes = backend.prepare(share.graph)
        if order.cache not in self.held:
            self.held[order.cache] = backend.cache(passes.layout, Capacity(*order.capacity))
        cache = self.held[order.cache]

        def advance(done: float) -> None:
            _trim_heap(0)
            progress(done)

        self.held[order.model] = backend.compile(passes, cache, order.rows, order.context, advance)
        _trim_heap(0)
        self._sites, self._outputs = passes.sites, share.outputs
        return graph.origin.fingerprint(backend.identity)

    def hold(self, order: messages.Hold) -> None:
        deltas = [
            own_deltas(list(map(_delta, sent)), self._outputs.get(site))
            for site, sent in enumerate(order.deltas)
        ]
        self.held[order.adapter] = self.backend.hold_adapter(self._sites, deltas)

    def obey(self, order: messages.Order) -> Any:
        """Gives the logits of a Read."""
        match order:
            case messages.Extend(model, spans):
                self.held[model].extend(list(map(self._span, spans)))
            case messages.Read(model, spans):
                return self.held[model].read(list(map(self._span, spans)))
            case messages.Copy(cache, pages, window_pages):
                self.held[cache].copy(*(list(map(PageCopy._make, each)) for each in (pages, window_pages)))
            case messages.GiveBack(cache, part, start, stop):
                self.held[cache].give_back(part, range(start, stop))
            case messages.Drop(number):
                self.held.pop(number, None)  # this rank may have failed to make it
        return None

    def _span(self, sent: messages.SentSpan) -> Span:
        adapter = None if sent.adapter is None else self.held[sent.adapter]
        tables = array("i", sent.pages), array("i", sent.window_pages)
        return Span(sent.start, sent.tokens, *tables, Carry(*sent.carry), adapter)


def sent_span(span: Span) -> messages.SentSpan:
    """Its adapter is one that has a `number`."""
    pages, window_pages = (array("i", table).tobytes() for table in (span.pages, span.window_pages))
    adapter = span.adapter and span.adapter.number
    return messages.SentSpan(span.start, list(span.tokens), pages, window_pages, span.carry, adapter)


def sent_delta(delta: Delta) -> messages.SentDelta:
    down, up = (bytearray(factor.contiguous().numpy().data) for factor in (delta.down, delta.up))
    return messages.SentDelta(delta.start, len(delta.down), down, up, delta.scale)


def _delta(sent: messages.SentDelta) -> Delta:
    def floats(data: bytearray) -> Tensor:
        return torch.frombuffer(data, dtype=torch.float32)

    down, up = floats(sent.down).view(sent.rank, -1), floats(sent.up).view(-1, sent.rank)
    return Delta(sent.start, down, up, sent.scale)
