import ctypes
import faulthandler
import gc
import math
import multiprocessing
import re
import resource
import signal
import sys
from itertools import product
from pathlib import Path

import pytest
import torch

from logitline_worker.backends.cpu.memory import Arena, address, allocate
from logitline_worker.backends.cpu.mxfp4 import store_mxfp4
from logitline_worker.backends.cpu.ops import experts
from logitline_worker.backends.cpu.program import Holdings
from logitline_worker.backends.cpu.weights import stored_bytes
from logitline_worker.backends.reference import evaluate
from logitline_worker.graph import ops
from logitline_worker.graph.state import KeyValues
from logitline_worker.graph.values import Graph, Scale, apply
from logitline_worker.graph.weight import Mxfp4, Weight
from tests.support.graphs import given, run_graph
from tests.support.worker import cpu_backend

EXPERTS, HIDDEN, WIDE = 6, 224, 160  # neither is a whole number of the chunks that are widened at a time


def seeded(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def mxfp4(*shape):
    generator, blocks = torch.Generator().manual_seed(0), (*shape[:-1], shape[-1] // 32)
    codes = torch.randint(256, (*blocks, 16), generator=generator, dtype=torch.uint8)
    stored = Mxfp4(codes, torch.randint(119, 123, blocks, generator=generator, dtype=torch.uint8))
    return Weight(shape, 4.25, lambda: stored)


def matrices(kind):
    shapes = (EXPERTS, 2 * WIDE, HIDDEN), (EXPERTS, HIDDEN, WIDE)
    if kind == "mxfp4":
        return [mxfp4(*shape) for shape in shapes]
    return [given((seeded(*shape) / 16).to(getattr(torch, kind))) for shape in shapes]


def routed(logits, chosen=2, renormalized=True):
    """Token i has row i of the logits."""
    return apply(ops.Route(Graph().add(ops.Embed(given(logits))), chosen, renormalized))


def mixture(logits, up, down, **options):
    route = routed(logits, **options)
    x = route.graph.add(ops.Embed(given(seeded(len(logits), up.shape[2], seed=1))))
    return apply(ops.Experts(x, route, ops.Activation("silu"), up, down))


def rows_of(value, tokens, threads=1):
    return run_graph(cpu_backend(threads), value.graph, [list(tokens)])[0]


def same_bits(a, b):
    return torch.equal(a.view(torch.int32), b.view(torch.int32))


@pytest.mark.parametrize("kind", ["bfloat16", "float16", "float32", "mxfp4"])
def test_a_row_has_the_bits_of_float32_weights_however_many_share_its_experts(kind):
    logits, weights = seeded(132, EXPERTS), matrices(kind)
    logits[:, 4] += 9  # so that one expert has every row
    out = mixture(logits, *weights)
    expected = rows_of(mixture(logits, *(each.changed(torch.Tensor.float) for each in weights)), range(132))
    torch.testing.assert_close(expected.double(), evaluate(out.graph, range(132)), rtol=2e-5, atol=2e-5)
    for rows in *range(1, 11), 40, 132:
        assert same_bits(rows_of(out, range(rows), threads=2), expected[:rows])


def test_an_expert_may_have_more_rows_than_a_block():
    logits = seeded(299, EXPERTS)
    logits[:, 4] += 9
    out = mixture(logits, *matrices("bfloat16"))
    expected = rows_of(out, range(299))
    # Ops before a store take a whole step at once, and the others a block at a time.
    apply(ops.Store(out, out, KeyValues(0, 1, HIDDEN)))
    assert same_bits(rows_of(apply(Scale(out, 1.0)), range(299), threads=2), expected)


@pytest.mark.parametrize("renormalized", [False, True])
def test_logits_that_are_not_finite_spoil_their_own_row_alone(renormalized):
    clean, weights = seeded(12, EXPERTS), matrices("bfloat16")
    logits, spoiled = clean.clone(), torch.arange(12) % 2 == 1
    logits[1], logits[3], logits[5] = math.nan, math.inf, -math.inf
    logits[7, 0], logits[9, -1], logits[11, 2] = math.nan, math.nan, math.inf
    for numbers in rows_of(routed(logits, 2, renormalized), range(12))[:, :2].tolist():
        assert numbers[0] < numbers[1] and set(numbers) <= set(range(EXPERTS))
    found, expected = (
        rows_of(mixture(each, *weights, renormalized=renormalized), range(12)) for each in (logits, clean)
    )
    assert found[spoiled].isnan().all()
    assert same_bits(found[~spoiled], expected[~spoiled])


def test_an_expert_with_a_logit_of_minus_infinity_has_no_weight():
    logits = torch.tensor([[-math.inf, -math.inf, 3.0, -math.inf]])
    assert rows_of(routed(logits), [0]).tolist() == [[0, 2, 0, 1]]


def run_with_unreadable_experts(unreadable):
    """Rows use experts 1 and 4. Reading one of the `unreadable` ends the process."""
    store, protect = experts.store_experts, ctypes.CDLL(None).mprotect

    def store_apart(*arguments, **options):
        stored = store(*arguments, **options)
        for expert in unreadable:
            data = stored[expert].fields["data"]
            data = stored[expert].fields["data"] = allocate(data.shape, data.dtype)
            assert protect(ctypes.c_void_p(address(data)), ctypes.c_size_t(data.nbytes), 0) == 0
        return stored

    experts.store_experts = store_apart
    logits = seeded(40, EXPERTS)
    logits[:, [1, 4]] += 20
    for kind, rows in product(("bfloat16", "float32", "mxfp4"), (1, 5, 40)):
        assert rows_of(mixture(logits, *matrices(kind)), range(rows)).isfinite().all()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("unreadable", "status"), [((0, 2, 3, 5), 0), ((4,), -signal.SIGSEGV)])
def test_a_step_reads_only_the_experts_that_it_uses(unreadable, status):
    rows_of(mixture(seeded(1, EXPERTS), *matrices("float32")), [0])  # the child inherits the kernels

    def child():
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        torch.set_num_threads(1)  # its pool of threads does not survive a fork
        run_with_unreadable_experts(unreadable)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == status


def test_every_code_of_mxfp4_is_widened_exactly_at_every_scale():
    """One gate is exactly 1 and the others are 0, so the outputs are a column of `down`."""
    codes = (torch.arange(16) * 17).byte().repeat(253)[None, :, None, None].expand(1, -1, 1, 16)
    down = Mxfp4(codes, torch.arange(253).byte().repeat_interleave(16)[None, :, None])
    outputs = codes.shape[1]
    x, up, bias = torch.zeros(1, outputs), torch.zeros(1, 64, outputs), torch.zeros(1, 64)
    bias[0, 5], bias[0, 32 + 5] = 128, 1 / 128
    route = routed(torch.zeros(1, 1), chosen=1)
    weights = given(up), Weight((1, outputs, 32), 4.25, lambda: down), given(bias)
    out = apply(ops.Experts(route.graph.add(ops.Embed(given(x))), route, ops.Activation("silu"), *weights))
    magnitudes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    expected = [sign * each * 2.0 ** (s - 127) for s in range(253) for sign in (1, -1) for each in magnitudes]
    for rows in 1, 9:
        assert rows_of(out, [0] * rows)[-1].tolist() == expected


def test_mxfp4_keeps_its_size():
    weight = mxfp4(256, 512)
    fields = store_mxfp4(weight.stored(), Arena()).fields
    assert sum(getattr(field, "nbytes", 0) for field in fields.values()) == 256 * 512 * 4.25 / 8
    assert stored_bytes(weight) == 256 * 512 * 4.25 / 8


def resident_bytes(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("kind", ["bfloat16", "mxfp4"])
def test_loading_takes_little_more_memory_than_the_experts_keep(kind):
    """A copy of all experts, in any format, would more than double it."""
    if kind == "mxfp4":
        one = mxfp4(1024, 1024).stored()
        stored = Mxfp4(one.codes.expand(96, -1, -1, -1), one.scales.expand(96, -1, -1))
        weight = Weight((96, 1024, 1024), 4.25, lambda: stored)
    else:
        weight = given(seeded(512, 1024).bfloat16().expand(64, -1, -1))
    backend = cpu_backend()
    holdings = Holdings(backend.kernels, backend.team, None, 1)
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # forgets this process's peak so far
    before = resident_bytes("VmRSS")
    experts.store_experts(holdings, weight, gated=True)
    assert 0.7 < (resident_bytes("VmHWM") - before) / stored_bytes(weight) < 1.4
