"""Each of the model's kernels against the CPU back end, and against itself in other batches."""

from itertools import product

import pytest
import torch

from logitline_worker.backends.cuda import matmul
from logitline_worker.backends.interface import Attention, CacheShape, Norm, Span
from logitline_worker.model.config import Rope
from logitline_worker.model.rope import rotary_table
from logitline_worker.scheduling.pages import PAGE_SIZE, PageCopy
from tests.support.worker import cpu_backend

TOLERANCES = {"float32": 2e-5, "float16": 5e-3, "bfloat16": 4e-2}
SHAPE = CacheShape(layers=2, heads=6, kv_heads=2, head_size=48, hidden_size=80)
QUERIES, QKV = 6 * 48, 10 * 48
PAGES = [5, 2, 9, 0, 7, 11, 3, 10, 1, 8]
every_type = pytest.mark.parametrize("dtype", TOLERANCES)


def normal(*shape, seed=0):
    """Values that every compute type holds."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return (values * 32).round().clamp(-127, 127) / 32


class Bench:
    """Runs a few kernels on any back end, with NaN wherever nothing was written."""

    def __init__(self, backend, shape=SHAPE, pages=12):
        self.backend, self.cache = backend, backend.cache(shape, pages)
        self.cache.kv[:] = float("nan")

    def run(self, spans, record, *inputs, precise=()):
        """`inputs` are values or, for an output, a width. Returns what the buffers then hold."""
        count = sum(len(span.tokens) for span in spans)
        buffers = []
        for index, values in enumerate(inputs):
            width = values if isinstance(values, int) else values.shape[1]
            buffers.append(
                self.backend.buffer(count + 3, width, precise=index in precise).fill_(float("nan"))
            )
            if not isinstance(values, int):
                buffers[-1][:count] = values
        program = self.backend.program(self.cache, count)
        record(program, *buffers)
        program.run(spans)
        assert all(buffer[count:].isnan().all() for buffer in buffers), "a kernel wrote past its rows"
        return [buffer[:count].float().cpu() for buffer in buffers]

    def norm(self, width, centred=False, seed=1):
        bias = self.backend.constant(normal(width, seed=seed + 1)) if centred else None
        return Norm(self.backend.constant(1 + normal(width, seed=seed) / 8), bias, 1e-5)

    def attention(self, window=0, plain=False):
        if plain:
            return Attention(1, window, None, None, None)
        rotary = self.backend.constant(rotary_table(Rope(1e4), SHAPE.head_size, 320))
        return Attention(1, window, rotary, self.norm(SHAPE.head_size), self.norm(SHAPE.head_size, seed=2))

    def store(self, spans, qkv, attention):
        self.run(spans, lambda program, x: program.store_kv(x, attention), qkv)

    def attend(self, spans, qkv, attention):
        width = self.cache.shape.heads * self.cache.shape.head_size
        return self.run(spans, lambda program, x, out: program.attend(x, attention, out), qkv, width)[1]


def span(start, end, pages=PAGES):
    return Span(start, [0] * (end - start), pages)


def assert_like_cpu(backend, compute, **options):
    tolerance = TOLERANCES[str(backend.dtype).removeprefix("torch.")]
    found, expected = compute(Bench(backend, **options)), compute(Bench(cpu_backend(), **options))
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


@every_type
def test_embeddings_of_tokens_and_positions(cuda, dtype):
    def compute(bench):
        def record(program, out):
            program.embed(bench.backend.matrix(normal(50, 80).bfloat16()), out)
            program.add_positions(bench.backend.matrix(normal(70, 80, seed=1).half()), out)

        spans = [Span(40, list(range(49, 29, -1)), PAGES), Span(0, [0, 7, 7], PAGES)]
        return bench.run(spans, record, 80, precise={0})

    assert_like_cpu(cuda(dtype), compute)


@every_type
@pytest.mark.parametrize(("width", "centred"), [(80, False), (80, True), (2064, False)])
def test_norms(cuda, dtype, width, centred):
    def compute(bench):
        norm, x = bench.norm(width, centred), normal(19, width) * 3 + 1
        return bench.run(
            [span(0, 19)], lambda program, x, out: program.norm(x, norm, out), x, width, precise={0}
        )

    assert_like_cpu(cuda(dtype), compute)


LAYERS = {
    "plain": (45, False, {}),
    "added": (144, True, {}),
    "gelu": (48, True, {"activation": "gelu"}),
    "gated": (160, True, {"activation": "silu", "gated": True}),
}


def multiply(bench, layer, x):
    columns, biased, options = LAYERS[layer]
    weight, bias = (normal(columns, x.shape[1], seed=1) / 16).bfloat16(), normal(columns, seed=2)
    matrix = bench.backend.matrix(weight, bias if biased else None, **options)

    def record(program, x, out):
        program.matmul(x, matrix, out, add=layer == "added")

    out = x[:, :columns] * 5 if layer == "added" else columns // (1 + (layer == "gated"))
    return bench.run([span(0, len(x))], record, x, out, precise=() if options else {1})[1]


@pytest.mark.parametrize(
    ("dtype", "layer"), [*product(["bfloat16"], LAYERS), ("float16", "added"), ("float32", "gated")]
)
def test_matmuls_are_right_and_give_a_row_the_same_bits_in_any_tile_and_place(cuda, dtype, layer):
    x = normal(131, 272) * 1.001
    assert_like_cpu(cuda(dtype), lambda bench: multiply(bench, layer, x))
    whole = multiply(Bench(cuda(dtype)), layer, x)
    for rows in slice(130, 131), slice(3, 20), slice(50, 120):
        assert torch.equal(multiply(Bench(cuda(dtype)), layer, x[rows]), whole[rows])


def test_a_tile_that_gives_other_bits_is_not_used(cuda, monkeypatch):
    backend, real = cuda("bfloat16"), matmul.matmul

    def rounds_differently_in_16_rows(rows, count, tile, x, matrix, out, add):
        return lambda: (
            real(rows, count, tile, x, matrix, out, add)(),
            out.mul_(1 + (tile.rows == 16) * 2**-23),
        )

    monkeypatch.setattr(matmul, "matmul", rounds_differently_in_16_rows)
    tiles = matmul.agreeing_tiles(backend.dtype, backend.device.place)
    assert [matmul.tile_for(count, tiles).rows for count in (1, 1024)] == [64, 128]


@pytest.mark.parametrize(
    ("dtype", "window", "plain"),
    [("bfloat16", 0, False), ("float16", 37, True), ("float32", 0, True), ("float32", 37, False)],
)
def test_attention_is_right_and_the_same_for_a_prompt_and_for_single_rows(cuda, dtype, window, plain):
    qkv, spans = normal(300, QKV), [span(0, 3), span(243, 270), span(299, 300)]
    positions = [position for start, tokens, _ in spans for position in range(start, start + len(tokens))]
    kept = []

    def compute(bench):
        attention = bench.attention(window, plain)
        bench.store([span(0, 300)], qkv, attention)
        kept.append((bench, attention, bench.attend(spans, qkv[positions], attention)))
        return kept[-1][-1]

    assert_like_cpu(cuda(dtype), compute)
    bench, attention, together = kept[0]
    singles = [256, 1, 255, 269]
    bench.store([span(255, 257)], qkv[255:257], attention)  # in other places of their tile
    alone = bench.attend([span(position, position + 1) for position in singles], qkv[singles], attention)
    assert torch.equal(alone, together[[positions.index(position) for position in singles]])


@pytest.mark.parametrize("window", [0, 700])
def test_attention_past_the_first_round_of_stripes(cuda, window):
    shape, qkv = CacheShape(layers=2, heads=2, kv_heads=1, head_size=16, hidden_size=16), normal(352, 64)
    pages = [page % 11 for page in range(80)]

    def compute(bench):
        attention = bench.attention(window, plain=True)
        bench.store([span(0, 352, pages)], qkv, attention)
        together = bench.attend([span(2300, 2310, pages)], qkv[:10], attention)
        assert torch.equal(bench.attend([span(2303, 2304, pages)], qkv[3:4], attention), together[3:4])
        return together

    assert_like_cpu(cuda("float16"), compute, shape=shape)


@pytest.mark.parametrize("column", [QUERIES, QKV - 1], ids=["key", "value"])
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_an_overflow_reaches_only_the_rows_that_attend_to_it(cuda, column, poison):
    bench, qkv, spans = Bench(cuda("float16")), normal(12, QKV), [span(0, 12)]
    attention = bench.attention(window=3, plain=True)
    bench.store(spans, qkv, attention)
    clean = bench.attend(spans, qkv, attention)
    qkv[5, column] = poison
    bench.store(spans, qkv, attention)
    found = bench.attend(spans, qkv, attention)
    assert found.isnan().any(1).nonzero().flatten().tolist() == [5, 6, 7]
    assert torch.equal(found[:5], clean[:5]) and torch.equal(found[8:], clean[8:])


@every_type
def test_stashed_states_and_keys_follow_a_chain_of_page_copies(cuda, dtype):
    residual, qkv = normal(40, 80) * 1.001, normal(40, QKV, seed=1)

    def compute(bench):
        attention, copied = bench.attention(), [span(30, 37, [5, 6])]
        bench.store([span(0, 40)], qkv, attention)
        bench.run([span(0, 40)], lambda program, *both: program.stash(*both), residual, qkv, precise={0})
        bench.cache.copy([PageCopy(2, 4, 8), PageCopy(4, 6, 5)])
        restored, queries = bench.run(
            copied, lambda program, *both: program.unstash(*both), 80, QKV, precise={0}
        )
        assert torch.equal(restored, residual[30:37])
        return bench.attend(copied, queries, attention)

    assert_like_cpu(cuda(dtype), compute)


def test_a_page_beyond_two_to_the_31_numbers_is_reached(cuda):
    backend, qkv = cuda("bfloat16"), normal(5, QKV)
    near, far = Bench(backend), Bench(backend)
    page = 2**31 // (SHAPE.kv_heads * PAGE_SIZE * SHAPE.head_size) + 1
    # Keys and values share their untouched memory, a page apart.
    room = near.cache.kv.new_empty(page + 2, *near.cache.kv.shape[3:])
    far.cache.kv = room.as_strided((2, 2, page + 1, *room.shape[1:]), (0, room.stride(0), *room.stride()))
    results = []
    for bench, spans in (near, [span(0, 5)]), (far, [span(0, 5, [page])]):
        bench.store(spans, qkv, bench.attention())
        results.append(bench.attend(spans, qkv, bench.attention()))
    assert torch.equal(*results)
    assert torch.equal(room[page + 1, 0, :5].float().cpu(), qkv[:, 8 * 48 : 9 * 48])
