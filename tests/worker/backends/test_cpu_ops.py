import random

import pytest
import torch

from logitline_worker.backends.reference import evaluate
from logitline_worker.graph import ops, values
from tests.support.graphs import TOKENS, Maker, run_graph
from tests.support.worker import cpu_backend
from tests.worker.backends.cases import CASES

SEQUENCES = [random.Random(length).choices(range(TOKENS), k=length) for length in (290, 41, 1)]


def graph_of(case):
    case(make := Maker())
    return make.graph


def test_every_op_has_a_case():
    defined = {kind for kind in (*vars(ops).values(), *vars(values).values()) if isinstance(kind, type)}
    used = {type(node.op) for case in CASES.values() for node in graph_of(case).nodes}
    assert {kind for kind in defined if issubclass(kind, values.Op)} - used == {values.Op}


@pytest.mark.parametrize("case", CASES)
def test_an_op_agrees_with_the_reference_and_has_the_same_bits_in_any_batch(case):
    graph = graph_of(CASES[case])
    alone = [run_graph(cpu_backend(), graph, [tokens])[0] for tokens in SEQUENCES]
    for tokens, found in zip(SEQUENCES, alone, strict=True):
        torch.testing.assert_close(found.double(), evaluate(graph, tokens), rtol=2e-5, atol=2e-5)
    for chunk in 1, 23:
        assert all(map(torch.equal, run_graph(cpu_backend(threads=2), graph, SEQUENCES, chunk), alone))
