import mmap

import pytest

from logitline_protocol.engine import LoadError
from logitline_worker.backends.cpu import backend, memory
from logitline_worker.graph.ops import Embed
from logitline_worker.graph.values import Graph
from logitline_worker.graph.weight import Weight
from tests.support.worker import cpu_backend


@pytest.fixture(autouse=True)
def a_small_process(monkeypatch):
    monkeypatch.setattr(backend, "resident_memory", lambda: 0)


def test_a_kernel_without_huge_pages_gives_ordinary_ones(monkeypatch):
    monkeypatch.setattr(
        mmap, "MADV_HUGEPAGE", 999, raising=False
    )  # unknown advice, as it is to such a kernel
    assert not memory.allocate((4,), "int32", huge=True).any()


def test_memory_that_cannot_be_had_is_one_line():
    with pytest.raises(LoadError, match="--kv-tokens"):
        memory.reserve(2**60, huge=True)


@pytest.mark.parametrize(("usable", "mappable", "gibibytes"), [(64, None, 4), (8, None, 2), (64, 3, 1)])
def test_the_default_cache_keeps_within_the_limits(monkeypatch, usable, mappable, gibibytes):
    monkeypatch.setattr(backend, "usable_memory", lambda: usable << 30)
    monkeypatch.setattr(backend, "mappable_memory", lambda: mappable and mappable << 30)
    assert cpu_backend().cache_bytes(Graph()) == gibibytes << 30


def test_weights_that_cannot_fit_are_refused_without_reading_them(monkeypatch):
    monkeypatch.setattr(backend, "usable_memory", lambda: 8 << 30)
    graph = Graph()
    graph.add(Embed(Weight((2**16, 2**15), 32, None)))
    with pytest.raises(LoadError, match=r"take 8.0 GiB, which does not fit the 8.0 GiB"):
        cpu_backend().cache_bytes(graph)


def test_an_update_needs_room_beside_the_old_weights_and_only_bfloat16_is_packed(monkeypatch):
    monkeypatch.setattr(backend, "usable_memory", lambda: 16 << 30)
    monkeypatch.setattr(backend, "resident_memory", lambda: 9 << 30)
    packed, plain = Graph(), Graph()
    packed.add(Embed(Weight((2**16, 2**16), 16, None, is_bfloat16=True)))
    plain.add(Embed(Weight((2**16, 2**16), 16, None)))
    assert cpu_backend().cache_bytes(packed) > 0
    with pytest.raises(LoadError, match=r"take 8.0 GiB.* the worker has 9.0"):
        cpu_backend().cache_bytes(plain)
