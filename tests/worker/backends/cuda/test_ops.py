"""Every op, option and family either agrees with the reference or is refused by name."""

import random

import pytest
import torch

from logitline_protocol.engine import LoadError
from logitline_worker.backends.reference import evaluate
from logitline_worker.graph import ops
from logitline_worker.graph.state import KeyValues
from logitline_worker.graph.values import apply
from tests.support.graphs import TOKENS, Maker, run_graph
from tests.worker.backends.cases import CASES, linear

# The ops that have no kernel, in any case that needs them. An activation runs only as part of a product.
LACKING = {"arithmetic": "Multiply", "convolution": "Convolve", "tied experts": "Scale"}
LACKING |= {name: "Route" for name in CASES if name.startswith("experts")}
LACKING |= {name: "DeltaRule" for name in CASES if name.startswith("delta rule")}
LACKING |= {
    name: "Activate" for name, case in CASES.items() if getattr(case, "keywords", {}).get("fused") is False
}


def graph_of(case):
    case(make := Maker())
    return make.graph


@pytest.mark.parametrize("case", CASES)
def test_an_op_agrees_with_the_reference_or_is_refused_by_name(cuda, case):
    backend, graph = cuda("float32"), graph_of(CASES[case])
    if case in LACKING:
        with pytest.raises(LoadError, match=f"the op {LACKING[case]}, which the CUDA back end does not have"):
            backend.prepare(graph)
        return
    tokens = random.Random(0).choices(range(TOKENS), k=40 if "window" in case else 7)
    (found,) = run_graph(backend, graph, [tokens])
    torch.testing.assert_close(found.double(), evaluate(graph, tokens), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("second", [(4, 2, 16), (2, 1, 32), (2, 2, 32)])
def test_layers_with_unlike_heads_are_refused(cuda, second):
    make = Maker()
    x = make.input(48)
    for number, (heads, kv_heads, size) in enumerate([(4, 2, 32), second]):
        widths, state = (heads * size, kv_heads * size, kv_heads * size), KeyValues(number, kv_heads, size)
        queries, keys, values = linear(make, x, sum(widths)).split(*widths)
        apply(ops.Store(keys, values, state))
        x = apply(ops.Attend(queries, state, 0.2))
    with pytest.raises(LoadError, match="layers differ in the number or size of their heads"):
        cuda("float32").prepare(make.graph)


def test_16_bits_refuse_a_product_of_the_float32_residual_stream(cuda):
    with pytest.raises(LoadError, match="multiplies its residual stream without a norm"):
        cuda("bfloat16").prepare(graph_of(CASES["residuals"]))
