import os
import subprocess
import sys

import pytest

from logitline_protocol.engine import LoadError
from logitline_protocol.lines import Begin
from logitline_worker.backends.cpu import backend, model
from tests.support.tiny_model import VOCABULARY
from tests.support.worker import Reply, alone, make_worker, request


def test_a_first_start_leaves_the_compiling_to_another_process(tmp_path):
    """With the smallest kernel. The test of the installed wheel has a whole first start."""
    program = (
        "from logitline_worker.backends.cpu import build\n"
        "from logitline_worker.backends.cpu.ops import pointwise\n"
        "print(build.Kernels(print, pointwise.KERNELS).counter.count)"
    )
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    *progress, compilations = subprocess.check_output(
        [sys.executable, "-c", program], env=environment, text=True
    ).splitlines()
    compiled = [line.partition("once: ")[2] for line in progress]
    assert compiled == ["pack_panels", "lead", "help_out", "pointwise"]
    assert compilations == "0"


def test_a_kernel_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with pytest.raises(LoadError, match=r"kernels cannot be kept in .*file/logitline.*XDG_CACHE_HOME"):
        backend.CpuBackend(1, print)


def test_a_large_vocabulary_is_read_in_fewer_rows_with_the_same_bits(tiny, monkeypatch):
    begin = request(range(150), 12, seed=1, logprobs=2, prompt_logprobs=2)
    expected = alone(make_worker(tiny), begin)
    monkeypatch.setattr(model, "_LOGIT_BYTES", 5 * 4 * VOCABULARY)
    worker = make_worker(tiny)
    assert worker._runner._model.read_rows == 5
    assert alone(worker, begin) == expected


def test_a_flush_gives_back_the_memory_of_idle_pages_but_not_of_running_ones(tiny):
    worker, begin = make_worker(tiny), request(range(40), 20, seed=1, logprobs=2)
    expected = alone(make_worker(tiny), begin)
    # The running request gets two pages between those of two that finish.
    worker.begin(Begin(1, 1, list(range(100, 160))))
    worker.begin(begin)
    worker.begin(Begin(2, 1, list(range(200, 260))))
    lines = worker.step()
    kv = worker._runner._cache.units["pages"]
    assert [page.any() for page in kv[:7]] == [True] * 6 + [False]
    worker.flush()
    assert [page.any() for page in kv[:7]] == [False] * 2 + [True] * 2 + [False] * 3
    while worker.busy:
        lines += worker.step()
    reply = Reply()
    for line in lines:
        if line.slot == begin.slot:
            reply.take(line)
    assert reply == expected
