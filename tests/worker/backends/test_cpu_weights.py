import pytest
import torch

from logitline_worker.backends.cpu.memory import Arena
from logitline_worker.backends.cpu.weights import store_weights
from logitline_worker.graph.ops import Embed, Linear
from logitline_worker.graph.values import Graph, apply
from tests.support.graphs import given, run_graph
from tests.support.worker import cpu_backend


def rows_of(table, rows, weight=None):
    """These rows of the table, times the weight if there is one."""
    x = Graph().add(Embed(given(table)))
    if weight is not None:
        apply(Linear(x, given(weight)))
    return run_graph(cpu_backend(), x.graph, [list(rows)])[0]


def awkward_weights(outputs, inputs):
    weight = torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(0))
    weight[3], weight[40, ::7], weight[41, 5], weight[-1, -1] = 0, 1e-12, 3e4, -0.0
    return weight.bfloat16()


def test_packing_loses_no_finite_bfloat16_value():
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    every = every.where(every.isfinite(), 0).reshape(-1, 64)
    table = torch.cat([every, awkward_weights(45, 64)])
    found = rows_of(table, range(len(table)))
    assert torch.equal(found.view(torch.int32), table.float().view(torch.int32))


def test_ordinary_weights_take_little_more_than_12_bits():
    weight = torch.randn(512, 576, generator=torch.Generator().manual_seed(0)).bfloat16()
    fields = store_weights(weight, Arena(), cpu_backend().kernels.pack).fields
    assert 8 * sum(getattr(field, "nbytes", 0) for field in fields.values()) / (512 * 576) < 12.5


@pytest.mark.parametrize("rows", [1, 2, 3, 5, 7, 17, 40, 300])
def test_a_row_has_the_same_product_in_any_batch_and_storage(rows):
    weight, x = awkward_weights(70, 1648), torch.randn(300, 1648, generator=torch.Generator().manual_seed(1))

    def product(weight, first, count):
        return rows_of(x, range(first, first + count), weight)

    batch = product(weight, 0, rows)
    assert torch.equal(batch, product(weight.float(), 0, rows))
    assert torch.equal(batch[-1:], product(weight, rows - 1, 1))
    assert torch.allclose(batch.double(), x[:rows].double() @ weight.double().T, rtol=1e-5, atol=1e-3)
