"""Experts and adapters in steps that fill several tiles, and with rows that are broken."""

import random
from dataclasses import replace

import pytest
import torch

from logitline_worker.backends.cuda.holdings import Holdings, stored_bytes
from logitline_worker.backends.interface import Capacity, PageCopy, Span
from logitline_worker.backends.reference import evaluate
from logitline_worker.graph import ops
from logitline_worker.graph.adapters import Delta, Layer
from logitline_worker.graph.values import apply
from logitline_worker.graph.weight import Weight
from tests.support.graphs import TOKENS, Maker, given, run_graph
from tests.worker.backends import cases


def compiled(backend, graph, pages=3):
    passes = backend.prepare(graph)
    cache = backend.cache(passes.layout, Capacity(pages))
    return backend.compile(passes, cache, 64, 64, lambda share: None), cache


def logits(model, spans):
    model.extend(spans)
    return model.read(spans)[: sum(len(span.tokens) for span in spans)].cpu().clone()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float16", 5e-3)])
def test_a_row_has_the_same_bits_however_many_share_its_experts(cuda, dtype, tolerance):
    """Two experts get more than a tile each, and most of the others none."""
    cases.experts(make := Maker(), count=9, kind=cases.CLAMPED, extras=True)
    ids = [7] * 68 + [3, 7]
    [found] = run_graph(cuda(dtype), make.graph, [ids])
    torch.testing.assert_close(found.double(), evaluate(make.graph, ids), rtol=tolerance, atol=tolerance)
    assert run_graph(cuda(dtype), make.graph, [[7, 3]])[0][[0] * 68 + [1, 0]].equal(found)


def test_routings_are_kept_best_first_and_a_broken_row_spoils_no_other(cuda):
    make, scores = Maker(), torch.randn(TOKENS, 5, generator=torch.Generator().manual_seed(0))
    scores[0], scores[1, 2], scores[2, 4], scores[3] = torch.nan, torch.nan, torch.inf, -torch.inf
    route = apply(ops.Route(make.graph.add(ops.Embed(given(scores))), 2, True))
    apply(ops.Experts(make.input(16), route, cases.SILU, make.weight(5, 32, 16), make.weight(5, 16, 16)))
    (model, cache), ids = compiled(cuda("float32"), make.graph), [4, 0, 1, 2, 3, 5, 6]
    found = logits(model, [Span(27, ids, [2, 0])])
    assert found[1:5].isnan().all()
    torch.testing.assert_close(found[[0, 5, 6]].double(), evaluate(make.graph, [4, 5, 6]), rtol=0, atol=2e-5)
    cache.copy([PageCopy(0, 1, 2)])
    kept = cache.experts([2, 1], range(27, 34))
    assert kept[[0, 5, 6]].equal(scores[4:7].topk(2).indices)
    assert all(len({*row} & {*range(5)}) == 2 for row in kept.tolist())


def test_more_copies_than_are_ordered_at_a_time(cuda):
    make, ids = Maker(), random.Random(0).choices(range(TOKENS), k=360)
    route = apply(ops.Route(make.input(4), 3, False))
    out = apply(
        ops.Experts(make.input(16), route, cases.SILU, make.weight(4, 32, 16), make.weight(4, 16, 16))
    )
    apply(ops.Route(out, 2, False))  # which puts the experts into the pass that takes all rows at once
    [found] = run_graph(cuda("float32"), make.graph, [ids])
    torch.testing.assert_close(found.double(), evaluate(make.graph, ids), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_mxfp4_is_widened_without_loss_and_counted_so(cuda, dtype):
    cases.experts(make := Maker(), mxfp4=True)
    backend, up = cuda(dtype), next(op.up for op, _ in make.graph.nodes if isinstance(op, ops.Experts))
    cache = backend.cache(backend.prepare(make.graph).layout, Capacity(1))
    held = Holdings(backend.device, backend.tiles, cache, 1).matrix(up)
    assert held.float().cpu().equal(up.read())
    assert held.nbytes == stored_bytes(replace(up, is_quantized=True), backend.dtype)


def adapted_graph(deltas=((),) * 6):
    """A gated product of more than one part of inputs, a plain one, and two experts; with these merged in."""
    make, sites, layers = Maker(), iter(deltas), (Layer("any", 0),)

    def merged(weight):
        values = weight.read().double()
        for matrix in values.view(-1, *values.shape[-2:]):
            for start, down, up, scale in next(sites):
                matrix[start : start + len(up)] += scale * up.double() @ down.double()
        return Weight(weight.shape, 32, values.float)

    wide = apply(ops.Linear(make.input(528), merged(make.weight(160, 528)), make.weight(160), layers))
    x = apply(
        ops.Linear(apply(ops.Activate(wide, cases.SILU, True)), merged(make.weight(16, 80)), None, layers)
    )
    route, up = apply(ops.Route(make.input(2), 2, True)), merged(make.weight(2, 32, 16))
    apply(ops.Experts(x, route, cases.SILU, up, merged(make.weight(2, 16, 16)), layers=(layers,) * 4))
    return make.graph


def random_deltas(sites, rank, every):
    """Two layers that overlap, and leave the first outputs alone. Only one in `every` sites has any."""
    generator = torch.Generator().manual_seed(rank)

    def delta(site, start):
        down = torch.randn(rank, site.inputs, generator=generator) / site.inputs**0.5
        return Delta(
            start, down, torch.randn(site.outputs - start, rank, generator=generator), 0.3 / rank**0.5
        )

    return [[delta(site, 3), delta(site, 9)] * (number % every == 0) for number, site in enumerate(sites)]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("bfloat16", 6e-2)])
def test_adapters_in_one_batch_agree_with_merged_weights_and_with_each_row_alone(cuda, dtype, tolerance):
    backend, graph = cuda(dtype), adapted_graph()
    sites, (model, _) = backend.prepare(graph).sites, compiled(backend, graph)
    deltas = [random_deltas(sites, 19, every=1), [()] * 6, random_deltas(sites, 2, every=3)]
    held = [backend.hold_adapter(sites, each) if each[0] else None for each in deltas]
    ids = random.Random(0).choices(range(TOKENS), k=18)
    # The first adapter's rows lie on both sides of the others', and of the end of 16 neighbours.
    owners = [0] * 3 + [1] * 9 + [2] * 2 + [0] * 4
    spans = [Span(row, [ids[row]], [0], adapter=held[owner]) for row, owner in enumerate(owners)]
    found = logits(model, spans)
    expected = [evaluate(adapted_graph(each), ids) for each in deltas]
    for row, owner in enumerate(owners):
        torch.testing.assert_close(found[row].double(), expected[owner][row], rtol=tolerance, atol=tolerance)
    assert (expected[0] - expected[1]).abs().max() > 10 * tolerance
    for row in 5, 13, 15:
        assert logits(model, spans[row : row + 1])[0].equal(found[row])
