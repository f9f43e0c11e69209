"""Every op and option against the reference."""

import random

import pytest
import torch

from logitline_worker.backends.reference import evaluate
from logitline_worker.graph import ops
from logitline_worker.graph.rotary import Rotary
from logitline_worker.graph.values import apply
from tests.support.graphs import TOKENS, Maker, run_graph
from tests.worker.backends import cases


def rotation(make):
    """By itself, which no family needs."""
    return apply(ops.Rotate(make.input(96), Rotary(32, tuple(torch.logspace(0, -3, 12).tolist()), 1.2)))


CASES = cases.CASES | {"rotation": rotation}


def graph_of(case):
    case(make := Maker())
    return make.graph


@pytest.mark.parametrize("case", CASES)
def test_an_op_agrees_with_the_reference(cuda, case):
    graph = graph_of(CASES[case])
    tokens = random.Random(0).choices(
        range(TOKENS), k=40 if "window" in case else 18 if "unlike" in case else 7
    )
    (found,) = run_graph(cuda("float32"), graph, [tokens])
    torch.testing.assert_close(found.double(), evaluate(graph, tokens), rtol=2e-5, atol=2e-5)
