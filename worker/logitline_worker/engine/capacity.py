"""How large the cache is."""

from logitline_worker.backends.interface import Backend, Capacity
from logitline_worker.backends.passes import Layout
from logitline_worker.graph.state import pages_for
from logitline_worker.graph.values import Graph


def choose_capacity(
    backend: Backend, graph: Graph, layout: Layout, context: int | None, kv_tokens: int | None
) -> Capacity:
    affordable = backend.cache_bytes(graph) // backend.bytes_of(layout).pages
    return Capacity(pages_for(kv_tokens) if kv_tokens else max(affordable, pages_for(context or 1)))
