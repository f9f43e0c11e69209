"""What Convolve and DeltaRule do with a span's Carry, and with extreme inputs."""

import random

import numpy as np
import pytest
import torch

from logitline_worker.backends.interface import FRESH, Capacity, Carry, Span
from logitline_worker.backends.reference import evaluate
from logitline_worker.graph import ops
from logitline_worker.graph.state import Recurrence
from logitline_worker.graph.values import apply
from tests.support.graphs import TOKENS, Maker, given, run_graph
from tests.support.worker import cpu_backend
from tests.worker.backends.cases import delta_rule

IDS = random.Random(0).choices(range(TOKENS), k=60)


def wide_convolution(make):
    """More columns than one item takes."""
    return apply(ops.Convolve(make.input(560), make.weight(560, 4), Recurrence(0, 3 * 560)))


class Recurrent:
    """A graph whose four states start as NaNs, so that reading a wrong one shows."""

    def __init__(self, case):
        case(make := Maker())
        backend = cpu_backend(threads=2)
        passes = backend.prepare(make.graph)
        cache = backend.cache(passes.layout, Capacity(16, 16, 4))
        self.model = backend.compile(passes, cache, 512, 512, lambda share: None)
        self.states = cache[passes.layout.recurrences[0]]
        self.states[:] = np.nan

    def extend(self, start, ids, carry):
        self.model.extend([span := Span(start, ids, range(16), carry=carry)])
        return self.model.read([span._replace(tokens=ids[:64])])[: len(ids)].clone()


@pytest.fixture(params=[wide_convolution, delta_rule])
def recurrent(request):
    return Recurrent(request.param)


@pytest.mark.parametrize("start", [0, 5])
@pytest.mark.parametrize(("kept", "drafts"), [(1, 1), (1, 20), (2, 3), (16, 1), (19, 35)])
def test_drafts_are_computed_and_leave_no_trace(recurrent, start, kept, drafts):
    whole, end = recurrent.extend(0, IDS, Carry(FRESH, 0, len(IDS))), start + kept
    recurrent.extend(0, IDS[:end], Carry(FRESH, 1, end))
    if start:
        recurrent.extend(0, IDS[:start], Carry(FRESH, 2, start))
    found = recurrent.extend(start, IDS[start : end + drafts], Carry(2 if start else FRESH, 2, kept))
    assert torch.equal(found, whole[start : end + drafts])
    assert np.array_equal(recurrent.states[2], recurrent.states[1])
    assert np.isnan(recurrent.states[3]).all()


def test_spans_go_on_from_one_snapshot_and_leave_it_as_it_was(recurrent):
    whole = recurrent.extend(0, IDS, Carry(FRESH, 0, len(IDS)))
    recurrent.extend(0, IDS[:32], Carry(FRESH, 1, 32))
    snapshot = recurrent.states[1].copy()
    recurrent.model.extend(
        [
            Span(32, IDS[32:], [0, 2], carry=Carry(1, 2, 28)),
            Span(32, IDS[32:35], [0, 3], carry=Carry(1, 3, 1)),
        ]
    )
    assert np.array_equal(recurrent.states[1], snapshot)
    assert np.array_equal(recurrent.states[2], recurrent.states[0])
    assert torch.equal(recurrent.extend(33, IDS[33:], Carry(3, 3, 27)), whole[33:])


def test_a_wide_convolution_agrees_with_the_reference():
    wide_convolution(make := Maker())
    [found] = run_graph(cpu_backend(), make.graph, [IDS])
    torch.testing.assert_close(found.double(), evaluate(make.graph, IDS), rtol=1e-5, atol=1e-6)


def heads_with(make, forget_bias, log_rate, values):
    heads = len(forget_bias)
    inputs = [make.input(width) for width in (16, 16, heads, heads)]
    state = Recurrence(0, heads * 16 * 16)
    return apply(ops.DeltaRule(values, *inputs, given(log_rate), given(forget_bias), 16, state))


def test_decays_are_accurate_for_tiny_and_huge_steps():
    """Each rate brings its head's step back to about 0.1, so a relative error in softplus would show."""
    bias = torch.tensor([-50.0, -30, -17, -14, -9, -5, -2, -1, 0, 1, 3, 9, 17, 30, 100, 1e4])
    log_rate = (0.1 / torch.nn.functional.softplus(bias.double())).log().float()
    heads_with(make := Maker(), bias, log_rate, make.input(256))
    [found] = run_graph(cpu_backend(), make.graph, [IDS])
    torch.testing.assert_close(found.double(), evaluate(make.graph, IDS), rtol=0, atol=1e-6)


def test_a_state_that_only_decays_never_holds_a_subnormal():
    def fading(make):
        values = torch.zeros(TOKENS, 256)
        values[0] = 1
        heads_with(make, torch.zeros(16), torch.linspace(0, 5, 16), make.graph.add(ops.Embed(given(values))))

    recurrent = Recurrent(fading)
    for position in range(150):
        recurrent.extend(position, [min(position, 1)], Carry(0 if position else FRESH, 0, 1))
        sizes = np.abs(recurrent.states[0])
        assert ((sizes == 0) | (sizes >= np.finfo(np.float32).tiny)).all()
    assert sizes.max() < 1e-20
