"""Every entry of the tables gives the standard tile's bits, and one that does not is left out."""

import pytest
import torch

from benchmarks.gpu import tiles as sweep
from logitline_worker.backends.cuda import attending, matmul, tiles
from logitline_worker.backends.cuda.attending import Scoring
from logitline_worker.backends.cuda.tiles import AttentionTile, AttentionTiles
from logitline_worker.graph.ops import Activation
from tests.worker.backends.cuda.bench import AttentionBench, span


def random(*shape, seed=0):
    """With every bit in use, so that another order of a sum would show."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_every_matmul_tile_gives_the_same_bits(cuda, dtype):
    backend = cuda(dtype)
    place, rules = backend.device.place, tiles.matmul_rules(backend.dtype)
    x, weight = (random(size, 272, seed=size).to(place, backend.dtype) for size in (35, 80))
    matrix = matmul.CudaMatrix(weight, random(80).to(place), Activation("silu"), gated=True)
    products = torch.full((len(rules), 35, 40), torch.nan, device=place)
    for rule, out in zip(rules, products, strict=True):
        matmul.matmul(torch.tensor([35], device=place), 35, rule.tile, x, matrix, out)()
    assert [rule for rule, out in zip(rules, products, strict=True) if not out.equal(products[-1])] == []
    assert backend.tiles == rules


def test_every_rule_is_the_first_that_fits_some_product():
    for dtype in torch.bfloat16, torch.float32:
        rules = tiles.matmul_rules(dtype)
        numbered = [rule._replace(tile=number) for number, rule in enumerate(rules)]
        found = [tiles.tile_for(rule.most_rows, rule.least_columns, numbered) for rule in rules]
        assert found == list(range(len(rules)))


def test_a_matmul_tile_that_gives_other_bits_is_not_used(cuda, monkeypatch):
    backend, real = cuda("bfloat16"), matmul.matmul
    odd = tiles.tile_for(1, 64, backend.tiles)

    def rounds_differently(rows, count, tile, x, matrix, out):
        return lambda: (real(rows, count, tile, x, matrix, out)(), out.mul_(1 + (tile == odd) * 2**-23))

    monkeypatch.setattr(matmul, "matmul", rounds_differently)
    rules = matmul.agreeing_tiles(backend.dtype, backend.device.place)
    assert rules == [rule for rule in backend.tiles if rule.tile != odd]


@pytest.mark.parametrize("size", tiles.ATTENTION_TILES)
def test_every_attention_tile_gives_the_same_bits(cuda, monkeypatch, size):
    """Spans on both sides of the short tile's rows, in a step that has both launches."""
    backend, qkv, spans = cuda("float16"), random(280, 6 * size), [span(240, 277), span(90, 92)]
    bench = AttentionBench(backend, qkv, window=200, plain=True, shape=(4, 1, size))
    bench.store([span(0, 280)], qkv)
    scoring = Scoring(1, 4, size, size**-0.5, softcap=0, window=200, has_window_pages=False)
    found = attending.agreeing_attention(scoring, backend.dtype, backend.device.place)
    monkeypatch.setattr(attending, "LONG_STEP", 32)

    def attended(table):
        monkeypatch.setattr(attending, "agreeing_attention", lambda *shape: table)
        return bench.attend(spans, qkv[[*range(240, 277), 90, 91]])

    standard = tiles.standard_attention(backend.dtype, size)
    assert attended(found).equal(attended(AttentionTiles(standard, standard)))
    if (dropped := set(tiles.ATTENTION_TILES[size]) - set(found)) and "sm_8" in backend.device.architecture:
        pytest.xfail(f"{dropped} is not used, since its warps divide the softmax otherwise")
    assert not dropped


def test_an_attention_tile_that_gives_other_bits_is_not_used(cuda, monkeypatch):
    backend, real = cuda("float16"), Scoring.launch
    table = AttentionTiles(AttentionTile(64, 4, 2), odd := AttentionTile(64, 4, 1))

    def rounds_differently(self, tile, *others, **arrays):
        launch = real(self, tile, *others, **arrays)
        return lambda: (launch(), arrays["sums"].mul_(1 + (tile == odd) * 2**-23))

    monkeypatch.setitem(tiles.ATTENTION_TILES, 128, table)
    monkeypatch.setattr(Scoring, "launch", rounds_differently)
    monkeypatch.setattr(attending, "trial_sums", attending.trial_sums.__wrapped__)
    scoring = Scoring(kv_heads=1, group=2, width=16, scale=0.25, softcap=0, window=0, has_window_pages=False)
    found = attending.agreeing_attention(scoring, backend.dtype, backend.device.place)
    assert found == (table.short, tiles.standard_attention(backend.dtype, 16))


def test_the_sweep_times_only_tiles_with_the_standard_bits(cuda, monkeypatch):
    backend, real = cuda("bfloat16"), sweep.matmul
    good, odd = tiles.Tile(16, 64, 64, 4, 3), tiles.Tile(16, 64, 32, 4, 3)

    def rounds_differently(rows, count, tile, x, matrix, out):
        return lambda: (real(rows, count, tile, x, matrix, out)(), out.mul_(1 + (tile == odd) * 2**-23))

    monkeypatch.setattr(sweep, "matmul", rounds_differently)
    monkeypatch.setattr(sweep, "candidates", lambda count, itemsize: [good, odd])
    monkeypatch.setattr(sweep, "_ROUND_BYTES", 1)
    assert set(sweep.time_tiles(backend, 3, 32, 48, repeats=1)) == {
        good,
        *(each.tile for each in backend.tiles),
    }
