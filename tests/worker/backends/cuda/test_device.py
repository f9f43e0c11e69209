"""Which GPUs are taken, and what is done around their start."""

import contextlib
import gc
from types import SimpleNamespace

import pytest
import torch
import triton

from logitline_protocol.engine import LoadError
from logitline_worker.backends.cuda.device import ALLOW_NEWER, Gpu
from logitline_worker.backends.cuda.model import CudaModel
from tests.support.worker import make_worker

INTERPRETED = triton.knobs.runtime.interpret


def gpu_of(monkeypatch, major, minor):
    properties = SimpleNamespace(name="X", major=major, minor=minor, multi_processor_count=1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=lambda: None))
    monkeypatch.setattr(triton.runtime, "driver", driver)
    return Gpu("cuda")


@pytest.mark.parametrize(("major", "minor"), [(10, 0), (12, 1)])
def test_a_gpu_above_sm_90_is_refused_unless_the_user_insists(monkeypatch, major, minor):
    monkeypatch.setenv(ALLOW_NEWER, "0")
    assert gpu_of(monkeypatch, 9, 0).architecture == "sm_90"
    with pytest.raises(LoadError, match=f"is sm_{major}{minor}, .* set {ALLOW_NEWER}=1"):
        gpu_of(monkeypatch, major, minor)
    monkeypatch.setenv(ALLOW_NEWER, "1")
    assert gpu_of(monkeypatch, major, minor).architecture == f"sm_{major}{minor}"


@pytest.mark.parametrize(
    ("raised", "message"),
    [
        ("The driver is too old (found version 12040).\nUpdate it.", r"it has CUDA 12\.4, .* needs 13\.0"),
        ("Found no NVIDIA driver.\nInstall one.", "torch says: Found no NVIDIA driver. Install one."),
    ],
)
def test_a_driver_that_is_old_or_missing_is_named(monkeypatch, raised, message):
    def init():
        raise RuntimeError(raised)

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    with pytest.raises(LoadError, match=message):
        Gpu("cuda")


def test_no_garbage_is_collected_during_a_capture(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=None))
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, **options: contextlib.nullcontext())
    collecting = []
    gpu_of(monkeypatch, 9, 0).record([lambda: collecting.append(gc.isenabled())])
    assert (collecting, gc.isenabled()) == ([True, False], True)


def test_every_back_end_of_a_process_counts_a_compilation(cuda):
    backends = cuda("bfloat16"), cuda("float32")
    before = [backend.compilations for backend in backends]
    triton.knobs.runtime.jit_cache_hook(fn=SimpleNamespace(name="_kernel"))
    assert [backend.compilations for backend in backends] == [count + 1 for count in before]


@pytest.mark.parametrize("dtype", ["bfloat16"] if INTERPRETED else ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("is_sound", [True, False])
def test_it_is_exact_only_if_company_changes_no_bit(cuda, tiny, monkeypatch, dtype, is_sound):
    backend, read = cuda(dtype), CudaModel.read
    if INTERPRETED:
        monkeypatch.setattr(backend, "trial_tokens", 2)
    if not is_sound:
        monkeypatch.setattr(
            CudaModel, "read", lambda model, spans: read(model, spans).mul_(1 + 2**-23 * (len(spans) - 1))
        )
    assert ("exact" in make_worker(tiny, backend).ready.features) == is_sound
