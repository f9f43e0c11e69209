from logitline_worker.kernels.cpu import backend
from logitline_worker.kernels.cpu.cache import page_bytes
from logitline_worker.kernels.interface import CacheShape
from tests.support.worker import cpu_backend


def test_the_default_cache_fits_a_containers_memory_limit(tmp_path, monkeypatch):
    shape, limit = CacheShape(30, 9, 3, 64, 576), tmp_path / "memory.max"
    monkeypatch.setattr(backend, "_CONTAINER_LIMIT", limit)
    limit.write_text(f"{40 * page_bytes(shape)}\n")
    assert cpu_backend().affordable_pages(shape) == 10
    limit.write_text("max\n")
    assert cpu_backend().affordable_pages(shape) > 10
