"""Times beside stock torch's, and as shares of what the card can do at best."""

import statistics
import time
from typing import NamedTuple

import torch

from benchmarks.gpu.random_model import INTERPRETED

_COPIED_BYTES, _MATRIX_SIZE = (1 << 16, 64) if INTERPRETED else (1 << 30, 8192)
_IN_A_ROW = 4  # so that the wait for the last counts for little

HEADER = f"{'':34} {'logitline':>12} {'stock torch':>12} {'ratio':>7} {'bandwidth':>10} {'FLOP/s':>7}"


class Load(NamedTuple):
    """The least that some work has to read and compute, or the most that a card does in a second."""

    bytes: float
    flops: float


class Figure(NamedTuple):
    name: str
    ours: float  # seconds
    stock: float
    load: Load
    goal: float | None = None  # for the ratio of the two times

    @property
    def missed(self):
        return self.goal is not None and self.ours > self.goal * self.stock

    def line(self, peak):
        bandwidth, flops = (least / most / self.ours for least, most in zip(self.load, peak, strict=True))
        times = f"{self.ours * 1e3:9.3f} ms {self.stock * 1e3:9.3f} ms {self.ours / self.stock:6.2f}x"
        verdict = "" if self.goal is None else f"  goal {self.goal:.2f}x {'MISSED' if self.missed else 'met'}"
        return f"{self.name:34} {times} {bandwidth:10.0%} {flops:7.0%}{verdict}"


def race(backend, *works, repeats):
    """Median seconds until each has finished on the device. They take turns, after one untimed round."""
    times = [[] for _ in works]
    synchronize = torch.get_device_module(backend.device.place).synchronize
    synchronize()
    for _ in range(1 + repeats):
        for work, taken in zip(works, times, strict=True):
            started = time.perf_counter()
            work()
            synchronize()
            taken.append(time.perf_counter() - started)
    return [statistics.median(taken[1:]) for taken in times]


def measure_peak(backend):
    """From stock torch's copy of a large tensor, read and written, and its product of two large matrices."""
    place, size = backend.device.place, _MATRIX_SIZE
    source, target = torch.ones(2, _COPIED_BYTES // 4, device=place)
    left, right, product = torch.randn(3, size, size, dtype=backend.dtype, device=place)
    copying, multiplying = race(
        backend,
        lambda: [target.copy_(source) for _ in range(_IN_A_ROW)],
        lambda: [torch.mm(left, right.T, out=product) for _ in range(_IN_A_ROW)],
        repeats=5,
    )
    return Load(_IN_A_ROW * 2 * _COPIED_BYTES / copying, _IN_A_ROW * 2 * size**3 / multiplying)
