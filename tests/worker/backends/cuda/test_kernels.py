"""Each of the model's kernels against the reference, and against itself in other batches."""

from itertools import product

import pytest
import torch

from logitline_worker.backends.fusion import fuse
from logitline_worker.backends.interface import Capacity, PageCopy, Span
from logitline_worker.backends.reference import evaluate
from logitline_worker.graph import ops
from logitline_worker.graph.state import PAGE_SIZE
from logitline_worker.graph.values import Graph, Value, apply
from tests.support.graphs import Maker, given
from tests.worker.backends import cases
from tests.worker.backends.cuda.bench import (
    PAGES,
    TOLERANCES,
    AttentionBench,
    Bench,
    known,
    norm,
    normal,
    span,
)

QUERIES, QKV = 6 * 48, 10 * 48
every_type = pytest.mark.parametrize("dtype", TOLERANCES)


@every_type
def test_embeddings_of_tokens_and_positions(cuda, dtype):
    bench, graph, tokens = Bench(cuda(dtype)), Graph(), [0, 7, 7, *[0] * 37, *range(49, 29, -1)]
    x = graph.add(ops.Embed(given(normal(50, 80).bfloat16())))
    out = x + known(normal(70, 80, seed=1).half(), graph)
    spans = [Span(40, tokens[40:], PAGES), Span(0, tokens[:3], PAGES)]
    _, found = bench.run(spans, fuse(graph), {x: None, out: None}, precise={x, out})
    bench.assert_right(found, graph, tokens, [*range(40, 60), 0, 1, 2])


@every_type
@pytest.mark.parametrize(("width", "centred"), [(80, False), (80, True), (2064, False)])
def test_norms(cuda, dtype, width, centred):
    bench, numbers = Bench(cuda(dtype)), normal(19, width) * 3 + 1
    out = norm(x := known(numbers), width, centred)
    _, found = bench.run([span(0, 19)], x.graph.nodes[1:], {x: numbers, out: None}, precise={x})
    bench.assert_right(found, x.graph, [0] * 19)


LAYERS = {
    "plain": (45, False, {}),
    "added": (144, True, {}),
    "gelu": (48, True, {"activation": ops.Activation("gelu_tanh")}),
    "gated": (160, True, {"activation": ops.Activation("silu"), "gated": True}),
}


def multiply(bench, layer, numbers):
    """The result, and its graph."""
    columns, biased, options = LAYERS[layer]
    weight, bias = (normal(columns, numbers.shape[1], seed=1) / 16).bfloat16(), normal(columns, seed=2)
    contents = {(x := known(numbers)): numbers}
    out = apply(ops.Linear(x, given(weight), given(bias) if biased else None))
    if options:
        out = apply(ops.Activate(out, **options))
    if layer == "added":
        onto = known(numbers[:, :columns] * 5, x.graph)
        contents[onto], out = numbers[:, :columns] * 5, onto + out
    contents[out] = None
    precise = () if options else set(contents) - {x}
    return bench.run([span(0, len(numbers))], fuse(x.graph)[-1:], contents, precise)[-1], x.graph


@pytest.mark.parametrize(
    ("dtype", "layer"), [*product(["bfloat16"], LAYERS), ("float16", "added"), ("float32", "gated")]
)
def test_matmuls_are_right_and_give_a_row_the_same_bits_in_any_tile_and_place(cuda, dtype, layer):
    bench, x = Bench(cuda(dtype)), normal(131, 272) * 1.001
    whole, graph = multiply(bench, layer, x)
    bench.assert_right(whole, graph, [0] * 131)
    for rows in slice(130, 131), slice(3, 20), slice(50, 120):
        assert torch.equal(multiply(bench, layer, x[rows])[0], whole[rows])


@pytest.mark.parametrize(
    ("dtype", "window", "plain"),
    [("bfloat16", 0, False), ("float16", 37, True), ("float32", 0, True), ("float32", 37, False)],
)
def test_attention_is_right_and_the_same_for_a_prompt_and_for_single_rows(cuda, dtype, window, plain):
    qkv, spans = normal(300, QKV), [span(0, 3), span(243, 270), span(299, 300)]
    positions = [position for start, tokens, *_ in spans for position in range(start, start + len(tokens))]
    bench = AttentionBench(cuda(dtype), qkv, window, plain)
    bench.store([span(0, 300)], qkv)
    together = bench.attend(spans, qkv[positions])
    bench.assert_attends(together, positions)
    singles = [256, 1, 255, 269]
    bench.store([span(255, 257)], qkv[255:257])  # in other places of their tile
    alone = bench.attend([span(position, position + 1) for position in singles], qkv[singles])
    assert torch.equal(alone, together[[positions.index(position) for position in singles]])


@pytest.mark.parametrize("window", [0, 700])
def test_attention_past_the_first_round_of_stripes(cuda, window):
    qkv, pages = normal(352, 64), [page % 11 for page in range(80)]
    repeated = qkv.repeat(7, 1)  # as the eleven pages are
    bench = AttentionBench(cuda("float16"), repeated, window, plain=True, shape=(2, 1, 16))
    bench.store([span(0, 352, pages)], qkv)
    together = bench.attend([span(2300, 2310, pages)], repeated[2300:2310])
    assert torch.equal(bench.attend([span(2303, 2304, pages)], repeated[2303:2304]), together[3:4])
    bench.assert_attends(together, range(2300, 2310))


@pytest.mark.parametrize("column", [QUERIES, QKV - 1], ids=["key", "value"])
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_an_overflow_reaches_only_the_rows_that_attend_to_it(cuda, column, poison):
    qkv, spans = normal(12, QKV), [span(0, 12)]
    bench = AttentionBench(cuda("float16"), qkv, window=3, plain=True)
    bench.store(spans, qkv)
    clean = bench.attend(spans, qkv)
    qkv[5, column] = poison
    bench.store(spans, qkv)
    found = bench.attend(spans, qkv)
    assert found.isnan().any(1).nonzero().flatten().tolist() == [5, 6, 7]
    assert torch.equal(found[:5], clean[:5]) and torch.equal(found[8:], clean[8:])


@every_type
def test_stashed_states_and_keys_follow_a_chain_of_page_copies(cuda, dtype):
    residual, qkv = normal(40, 80) * 1.001, normal(40, QKV, seed=1)
    backend, copied = cuda(dtype), [span(30, 37, [5, 6])]
    bench = AttentionBench(backend, qkv, stashed=[(80, torch.float32), (QUERIES, backend.dtype)])
    x = Value(bench.qkv.graph, base=99, start=0, width=80)  # which no op reads

    def stash(spans, *contents, restore):
        def record(recorder):
            recorder.stash([x, bench.queries], restore=restore)

        return bench.run(spans, record, dict(zip([x, bench.qkv], contents, strict=True)), precise={x})

    bench.store([span(0, 40)], qkv)
    stash([span(0, 40)], residual, qkv, restore=False)
    bench.cache.copy([PageCopy(2, 4, 8), PageCopy(4, 6, 5)])
    restored, queries = stash(copied, None, None, restore=True)
    assert torch.equal(restored, residual[30:37])
    bench.assert_attends(bench.attend(copied, queries), range(30, 37))


def test_window_pages_behind_the_window_are_never_read(cuda):
    """The first is another sequence's by now, and holds NaN."""
    cases.attention(make := Maker(), window=3, layers=2, normed=False, pairs=0)
    backend, ids = cuda("float32"), list(range(38))
    passes = backend.prepare(make.graph)
    cache = backend.cache(passes.layout, Capacity(2, 3))
    cache.kv.fill_(torch.nan)
    model = backend.compile(passes, cache, 36, 64, lambda share: None)
    model.extend([Span(0, ids[:36], [0, 1], [1, 2])])
    cache.copy([], [PageCopy(2, 0, 4)])
    (state,) = passes.layout.windowed
    cache[state][:, 1:], cache[state][:, 0, :, :2] = torch.nan, torch.nan
    model.extend([last := Span(36, ids[36:], [0, 1], [1, 0])])
    expected = evaluate(make.graph, ids)[36:]
    torch.testing.assert_close(model.read([last])[:2].cpu().double(), expected, rtol=2e-5, atol=2e-5)


def test_a_page_beyond_two_to_the_31_numbers_is_reached(cuda):
    backend, qkv = cuda("bfloat16"), normal(5, QKV)
    near, far = AttentionBench(backend, qkv), AttentionBench(backend, qkv)
    page = 2**31 // (2 * PAGE_SIZE * 48) + 1
    # Keys and values share their untouched memory, a page apart.
    room = near.cache.kv.new_empty(page + 2, 2, PAGE_SIZE, 48)
    both = room.as_strided((2, page + 1, *room.shape[1:]), (room.stride(0), *room.stride()))
    far.cache.places = dict.fromkeys(far.cache.places, both)
    results = []
    for bench, spans in (near, [span(0, 5)]), (far, [span(0, 5, [page])]):
        bench.store(spans, qkv)
        results.append(bench.attend(spans, qkv))
    assert torch.equal(*results)
    assert torch.equal(room[page + 1, 0, :5].float().cpu(), qkv[:, 8 * 48 : 9 * 48])
