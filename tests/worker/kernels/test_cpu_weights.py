import pytest
import torch

from logitline_worker.kernels.interface import CacheShape, Span
from tests.support.worker import cpu_backend


def run_program(record, rows, width, tokens=None):
    backend = cpu_backend()
    out = backend.buffer(rows, width)
    program = backend.program(backend.cache(CacheShape(1, 1, 1, 16, 16), 1), rows)
    record(program, out)
    program.run([Span(0, tokens or [0] * rows, [0] * rows)])
    return out


def awkward_weights(outputs, inputs):
    weight = torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(0))
    weight[3], weight[40, ::7], weight[41, 5], weight[-1, -1] = 0, 1e-12, 3e4, -0.0
    return weight.bfloat16()


def test_packing_loses_no_finite_bfloat16_value():
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    every = every.where(every.isfinite(), 0).reshape(-1, 64)
    table = torch.cat([every, awkward_weights(45, 64)])
    matrix, rows = cpu_backend().matrix(table), len(table)
    found = run_program(lambda program, out: program.embed(matrix, out), rows, 64, list(range(rows)))
    assert torch.equal(found.view(torch.int32), table.float().view(torch.int32))


def test_ordinary_weights_take_little_more_than_12_bits():
    weights = (
        cpu_backend()
        .matrix(torch.randn(512, 576, generator=torch.Generator().manual_seed(0)).bfloat16())
        .weights
    )
    assert 8 * sum(array.nbytes for array in weights.arrays) / (512 * 576) < 12.5


@pytest.mark.parametrize("rows", [1, 2, 3, 5, 7, 17, 40, 300])
def test_a_row_has_the_same_product_in_any_batch_and_storage(rows):
    backend, weight = cpu_backend(), awkward_weights(70, 1648)
    x = backend.buffer(300, 1648).normal_(generator=torch.Generator().manual_seed(1))

    def product(weight, first, count):
        return run_program(
            lambda program, out: program.matmul(x[first:], backend.matrix(weight), out), count, 70
        )

    batch = product(weight, 0, rows)
    assert torch.equal(batch, product(weight.float(), 0, rows))
    assert torch.equal(batch[-1:], product(weight, rows - 1, 1))
    assert torch.allclose(batch.double(), x[:rows].double() @ weight.double().T, rtol=1e-5, atol=1e-3)
