import mmap

import pytest

from logitline_protocol.engine import LoadError
from logitline_worker.kernels.cpu import backend, memory
from logitline_worker.kernels.cpu.cache import page_bytes
from logitline_worker.kernels.interface import CacheShape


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
    shape = CacheShape(layers=2, heads=4, kv_heads=2, head_size=32, hidden_size=128)
    assert backend.CpuBackend.affordable_pages(None, shape) == (gibibytes << 30) // page_bytes(shape)
