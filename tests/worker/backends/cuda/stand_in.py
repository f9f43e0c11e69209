"""Drive the back end as on a GPU, with Triton's real compiler and a driver that launches nothing.

python -m tests.worker.backends.cuda.stand_in ARCHITECTURE DTYPE SHAPE

Prints, as JSON, what was compiled for one of shapes.py, or for the model in a folder with a sliding window.
It needs a process of its own, because Triton chooses between compiler and interpreter on import.
"""

import contextlib
import dataclasses
import json
import random
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.gpu.random_model import compile_with_cache, random_graph
from logitline_protocol.lines import Params
from logitline_worker.backends.cuda.backend import CudaBackend
from logitline_worker.backends.cuda.device import Gpu
from logitline_worker.backends.interface import Span
from logitline_worker.backends.picks import EDIT
from logitline_worker.checkpoint.checkpoint import Checkpoint
from logitline_worker.graph.ops import Attend
from logitline_worker.graph.values import Node
from logitline_worker.models.registry import build, read_family
from logitline_worker.sampling.pick import Draw, Pick, Report
from logitline_worker.sampling.selection import select
from tests.worker.backends.cuda.shapes import SHAPES

MOST_PROGRAMS = (2**31 - 1, 65_535, 65_535)
STEP_SIZES = (1, 2, 15, 16, 17, 33, 64, 129, 132)


class Driver:
    def __init__(self, architecture):
        self._target = GPUTarget("cuda", architecture, 32)
        self.utils = self
        self.launches = 0
        self.capturing = False

    def get_current_target(self):
        return self._target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": 1 << 20}

    def load_binary(self, *arguments):
        assert not self.capturing, "a kernel was loaded while a graph was captured"
        return object(), object(), 0, 0, 1024

    def launcher_cls(self, source, metadata):
        return self._launch

    def _launch(self, *arguments):
        assert all(0 < count <= most for count, most in zip(arguments, MOST_PROGRAMS, strict=False))
        self.launches += not self.capturing

    @contextlib.contextmanager
    def capture(self, graph, **options):
        self.capturing = True
        yield
        self.capturing = False


def stand_in_gpu(architecture, driver):
    properties = SimpleNamespace(major=architecture // 10, minor=architecture % 10, multi_processor_count=108)
    mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        device_count=lambda: 1,
        get_device_properties=lambda index: properties,
        set_device=lambda index: None,
        CUDAGraph=lambda: SimpleNamespace(replay=lambda: None),
        graph=driver.capture,
    ).start()
    gpu = Gpu("cuda")
    gpu.place = torch.device("cpu")
    return gpu


def describe(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name.lstrip("_"),
        "registers": int(registers),
        "spilled": int(stack),
        "shared": kernel.metadata.shared,
        "tensor_cores": sorted(set(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync)", ptx))),
        "tf32": ".tf32" in ptx,
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
    }


def untouched(*shape, **options):
    """Weights whose memory is never written."""
    tensor = torch.empty(*shape, **options)
    tensor.mul_ = lambda factor: tensor
    return tensor


def serve_varied_steps(backend, model, vocabulary):
    """Counts and offsets of 0, 1, multiples of 16 and others, which Triton tells apart if it may."""
    rng, pages = random.Random(0), [0] * 300
    for count in STEP_SIZES:
        spans = [Span(rng.choice([0, 1, 16, 8191]), [0] * rng.choice([1, 2]), pages) for _ in range(count)]
        model.extend(spans)
        logits = model.read([Span(span.start, [0], pages) for span in spans])
        edits = np.zeros(count % 17, EDIT)
        mask = np.ones(-(-vocabulary // 32), np.int32) if count % 2 else None
        select(
            backend,
            logits,
            [Pick(Draw(Params(), 0, edits, mask), Report("raw", count % 4, (0,) * (count % 3)))] * count,
        )


def main(architecture, dtype, shape):
    driver, kernels = Driver(architecture), []
    triton.runtime.driver.set_active(driver)
    gpu, compile_kernel = stand_in_gpu(architecture, driver), triton.compiler.compile

    def compile_and_keep(*arguments, **options):
        kernels.append(compile_kernel(*arguments, **options))
        return kernels[-1]

    mock.patch("triton.compiler.compile", compile_and_keep).start()
    with mock.patch("logitline_worker.backends.cuda.backend.open_device", return_value=gpu):
        backend = CudaBackend("cuda", dtype, lambda line: None)
    with contextlib.ExitStack() as files:
        if shape not in SHAPES:
            checkpoint = Checkpoint(shape, print)
            decoder = read_family(checkpoint.config)
            graph = build(decoder, files.enter_context(checkpoint.tensors(decoder.tensor_name)))
            op, out = next(node for node in graph.nodes if isinstance(node.op, Attend))
            graph.nodes[out.base] = Node(dataclasses.replace(op, window=5), out)
        else:
            decoder = read_family(SHAPES[shape])
            graph = random_graph(decoder, backend, untouched)
        model, _ = compile_with_cache(backend, graph, pages=1, rows=1100, context=64)

    first = [Span(0, [0], [0])]
    model.extend(first)
    select(backend, model.read(first), [Pick(0, None)])
    ready, driver.launches = backend.compilations, 0
    serve_varied_steps(backend, model, decoder.vocab_size)
    counts = {"before_ready": ready, "after_ready": backend.compilations - ready, "launches": driver.launches}
    print(
        json.dumps({**counts, "steps": len(STEP_SIZES), "kernels": [describe(kernel) for kernel in kernels]})
    )


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
