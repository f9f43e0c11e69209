"""What Convolve and DeltaRule do with a span's Carry, and with extreme inputs."""

import random

import pytest
import torch

from logitline_worker.backends.interface import FRESH, Capacity, Carry, Span
from logitline_worker.backends.reference import evaluate
from logitline_worker.graph import ops
from logitline_worker.graph.state import Recurrence
from logitline_worker.graph.values import apply
from tests.support.graphs import TOKENS, Maker, given, run_graph

IDS = random.Random(0).choices(range(TOKENS), k=11)


def convolution(make):
    """More columns than one program takes."""
    return apply(ops.Convolve(make.input(144), make.weight(144, 4), Recurrence(0, 3 * 144)))


def delta_rule(make, forget_bias=(0.0,), log_rate=(-2.0,), key_size=48):
    heads, rates = len(forget_bias), (given(torch.as_tensor(each)) for each in (log_rate, forget_bias))
    inputs = [make.input(width) for width in (16 * heads, key_size, key_size, heads, heads)]
    return apply(ops.DeltaRule(*inputs, *rates, key_size, Recurrence(0, heads * key_size * 16)))


@pytest.mark.parametrize("case", [convolution, delta_rule])
def test_spans_go_on_from_a_snapshot_or_in_place_and_drafts_leave_no_trace(cuda, case):
    case(make := Maker())
    backend = cuda("float32")
    passes = backend.prepare(make.graph)
    cache = backend.cache(passes.layout, Capacity(2, 0, 5))
    model = backend.compile(passes, cache, 16, 16, lambda share: None)
    states = cache[passes.layout.recurrences[0]].fill_(torch.nan)

    def extend(*spans):
        model.extend(spans)
        return model.read(spans)[: sum(len(span.tokens) for span in spans)].cpu().clone()

    whole = extend(Span(0, IDS, [0], carry=Carry(FRESH, 0, 11)))
    torch.testing.assert_close(whole.double(), evaluate(make.graph, IDS), rtol=2e-5, atol=2e-5)
    extend(Span(0, IDS[:2], [0], carry=Carry(FRESH, 1, 2)))
    snapshot = states[1].clone()
    drafted = Span(2, IDS[2:6], [1], carry=Carry(1, 3, 1))
    assert extend(drafted, Span(2, IDS[2:], [0], carry=Carry(1, 2, 9))).equal(
        torch.cat([whole[2:6], whole[2:]])
    )
    assert extend(Span(3, IDS[3:5], [1], carry=Carry(3, 3, 1))).equal(whole[3:5])
    assert extend(Span(4, IDS[4:], [1], carry=Carry(3, 3, 7))).equal(whole[4:])
    assert states[1].equal(snapshot) and states[2].equal(states[0]) and states[3].equal(states[0])
    assert states[4].isnan().all()


def test_decays_are_accurate_for_tiny_and_huge_steps(cuda):
    """Each rate brings its head's step back to about 0.1, so a relative error in softplus would show."""
    bias = torch.tensor([-50.0, -15, -9, 1, 1e4])
    log_rate = (0.1 / torch.nn.functional.softplus(bias.double())).log().float()
    delta_rule(make := Maker(), bias, log_rate, key_size=16)
    [found] = run_graph(cuda("float32"), make.graph, [IDS[:4]])
    torch.testing.assert_close(found.double(), evaluate(make.graph, IDS[:4]), rtol=0, atol=2e-6)
