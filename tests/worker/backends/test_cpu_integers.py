"""The integer kernels, by themselves."""

import hashlib

import pytest
import torch

from logitline_worker.backends.cpu.integers.packing import store_strips
from logitline_worker.backends.cpu.memory import Arena
from logitline_worker.graph.ops import Activate, Activation, Embed, Experts, Linear, Route
from logitline_worker.graph.quantized import KINDS, Quantized
from logitline_worker.graph.values import Graph, apply
from logitline_worker.graph.weight import joined
from tests.support.graphs import TOKENS, Maker, given, run_graph
from tests.support.quantized import as_weight, random_blocks, random_weight
from tests.support.worker import cpu_backend

# Never record it anew: where it fails, the promise is broken.
DIGEST = "198a66348df2bf59"
SILU = Activation("silu")


def integers():
    return cpu_backend(2, "int16")


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def product(x, weight, finish=lambda value: value, lengths=None):
    """Of the rows of `x` as they are, in batches of these lengths."""
    graph, backend = Graph(), integers()
    table = given(x)
    finish(apply(Linear(graph.add(Embed(table)), weight)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "_integral", lambda _: {weight})  # the table would be rounded too
        return run_graph(backend, graph, [list(range(length)) for length in lengths or [len(x)]])


def matrix(kind, outputs, inputs):
    return (
        given(normal(outputs, inputs, seed=1)) if kind == "floats" else random_weight(kind, outputs, inputs)
    )


def assert_close(found, x, weight):
    """The worst that rounding can do: half a unit in each code, of both blocks."""
    weights = weight.read().double()
    bound = 2e-4 * x.double().norm(dim=1)[:, None] * weights.norm(dim=1)
    assert ((found - x.double() @ weights.T).abs() <= bound).all()


@pytest.mark.parametrize("kind", ["floats", *KINDS])
def test_a_row_has_the_same_close_result_among_any_number_of_rows(kind):
    x, weight = normal(131, 768), matrix(kind, 72, 768)
    *parts, whole = product(x, weight, lengths=[*range(1, 18), 131])
    assert_close(whole, x, weight)
    assert all(part.equal(whole[: len(part)]) for part in parts)


@pytest.mark.parametrize(("kind", "inputs"), [("floats", 16), ("floats", 304), ("Q4_1", 32), ("Q5_0", 288)])
def test_a_width_may_end_within_a_block_or_a_chunk(kind, inputs):
    x, weight = normal(20, inputs), matrix(kind, 7, inputs)
    few, whole = product(x, weight, lengths=[2, 20])
    assert_close(whole, x, weight)
    assert few.equal(whole[:2])


def test_joined_and_gated_matrices_may_mix_kinds():
    x = normal(20, 256)
    weight = joined(
        [random_weight(kind, rows, 256) for kind, rows in (("Q4_K", 16), ("Q6_K", 48), ("Q8_0", 32))]
    )
    few, whole = product(x, weight, lengths=[3, 20])
    assert_close(whole, x, weight)
    assert few.equal(whole[:3])
    [gated] = product(x, weight, lambda value: apply(Activate(value, SILU, gated=True)))
    assert torch.allclose(gated, torch.nn.functional.silu(whole[:, :48]) * whole[:, 48:], atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_a_table_gives_exactly_the_values_of_its_file_from_about_its_size(kind):
    blocks, graph = random_blocks(kind, 40, 512), Graph()
    graph.add(Embed(as_weight(blocks)))
    assert run_graph(integers(), graph, [list(range(40))])[0].equal(blocks.dense())
    [memory] = store_strips(
        [Quantized(kind, blocks.data[:32])], Arena(), integers().kernels.run, gated=False
    ).memory
    assert memory.nbytes <= 1.03 * blocks.data[:32].numel()


def extremes(width):
    """Rows that put a whole norm in one value, spread it evenly, or do something in between."""
    rows = [torch.ones(width), -torch.ones(width), (-1.0) ** torch.arange(width), torch.zeros(width)]
    return torch.stack(rows + [(torch.arange(width) % 64 < count).float() for count in (1, 2, 3, 4, 5, 31)])


@pytest.mark.parametrize(
    ("inputs", "weights"), [(1, 1), (3e38, 1e-30), (1e19, 1e-3), (1e-12, 1e30), (0.9, 1.1)]
)
def test_extreme_rows_do_not_overflow(inputs, weights):
    x, weight = extremes(128) * inputs, given(extremes(128) * weights)
    assert_close(product(x, weight)[0], x, weight)


@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
@pytest.mark.parametrize("kind", ["Q8_0", "Q6_K", "Q5_K"])
def test_the_largest_codes_do_not_overflow(kind, byte):
    blocks = random_blocks(kind, 16, 256)
    codes = blocks.data.view(16, -1, KINDS[kind].size)
    codes[..., {"Q8_0": slice(2, None), "Q6_K": slice(192), "Q5_K": slice(4, None)}[kind]] = byte
    if kind == "Q6_K":
        codes[..., 192:208] = 0x80
    x, weight = extremes(256), as_weight(blocks)
    assert_close(product(x, weight)[0], x, weight)


def test_tiny_values_lose_their_digits_and_nothing_else():
    x = torch.cat([extremes(64) * size for size in (1e-18, 1e-30, 1e-44)])
    assert (product(x, given(extremes(64)))[0] - x @ extremes(64).T).abs().max() < 1e-17


@pytest.mark.parametrize("kind", ["floats", "Q4_K"])
def test_a_value_that_is_not_finite_spoils_all_of_its_row_and_no_other(kind):
    x, weight = normal(12, 256), matrix(kind, 32, 256)
    [before] = product(x, weight)
    x[[1, 2, 3], [0, 100, 255]] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    few, after = product(x, weight, lengths=[4, 12])
    assert few[1:].isnan().all() and after[1:4].isnan().all()
    assert after[[0, *range(4, 12)]].equal(before[[0, *range(4, 12)]])


@pytest.mark.parametrize("kind", ["floats", "MXFP4", "Q4_K"])
def test_experts_are_close_to_those_in_floats_in_any_batch(kind):
    make = Maker()
    x = make.input(256)
    shapes = (4, 512, 256), (4, 256, 256)
    matrices = [make.weight(*shape) if kind == "floats" else random_weight(kind, *shape) for shape in shapes]
    apply(Experts(x, apply(Route(x.split(16, 240)[0].split(4, 12)[0], 2, True)), SILU, *matrices))
    tokens = list(range(TOKENS))
    one, whole = run_graph(integers(), make.graph, [tokens[:1], tokens])
    [floats] = run_graph(cpu_backend(), make.graph, [tokens])
    assert 0 < (whole - floats).abs().max() < 2e-3 * floats.std()
    assert one.equal(whole[:1])


def digest():
    x = (torch.arange(20 * 512).view(20, 512) * 7919 % 2003 - 1001) / 64
    weights = [given(x.flip(1) / 128), *(random_weight(kind, 40, 512) for kind in KINDS)]
    results = [each for weight in weights for each in product(x, weight, lengths=[1, 3, 20])]
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in results)).hexdigest()[:16]


def test_the_bits_are_those_of_every_processor():
    assert digest() == DIGEST


if __name__ == "__main__":
    print(digest())
