"""Qwen3-8B's shape on a GPU. The interpreter runs the same code at a tiny shape."""

import random

import pytest
import torch
import triton
import typer
from msgspec.structs import replace

from benchmarks.gpu import error, speed
from benchmarks.gpu.random_model import QWEN3_8B, TINY, compile_with_cache, random_graph
from logitline_worker.backends.interface import Span
from logitline_worker.graph.state import pages_for

INTERPRETED = triton.knobs.runtime.interpret
SIZES = TINY if INTERPRETED else replace(QWEN3_8B, num_hidden_layers=4)
LENGTH = 36 if INTERPRETED else 2400
CHUNKS = (1, 7, 20) if INTERPRETED else (1, 7, 20, 64, 100, 300, 1000)


@pytest.mark.parametrize("dtype", ["bfloat16"] if INTERPRETED else ["bfloat16", "float16", "float32"])
def test_logits_have_the_same_bits_in_any_chunks_and_company(cuda, dtype):
    backend, rng, pages = cuda(dtype), random.Random(0), pages_for(LENGTH)
    model, cache = compile_with_cache(backend, random_graph(SIZES, backend), 2 * pages, LENGTH, LENGTH)
    ids, other = (rng.choices(range(SIZES.vocab_size), k=LENGTH) for _ in range(2))
    table, other_table = range(pages), range(pages, 2 * pages)
    model.extend([Span(0, ids, table)])
    expected = model.read([Span(LENGTH - 30, ids[-30:], table)])[:30].clone()
    assert expected.isfinite().all()
    compilations = backend.compilations
    assert compilations or INTERPRETED

    cache.kv.fill_(torch.nan)
    table, other_table, start = other_table[::-1], table, 0
    while start < LENGTH:
        spans = [Span(start, ids[start : start + rng.choice(CHUNKS)], table)]
        spans.insert(rng.randrange(2), Span(0, other[: rng.choice(CHUNKS[:-1])], other_table))
        model.extend(spans)
        start += len(next(span.tokens for span in spans if span.pages is table))
    for back in 30, 11, 1:
        spans = [Span(0, other[:1], other_table)] * (back - 1) * (1 if INTERPRETED else 4)
        found = model.read([*spans, Span(LENGTH - back, [ids[-back]], table)])[len(spans)]
        assert torch.equal(found, expected[-back])
    assert backend.compilations == compilations


@pytest.mark.skipif(not INTERPRETED, reason="`make test-gpu` runs the benchmark itself")
def test_the_speed_benchmark_fails_on_a_missed_goal_or_unlike_models(cuda, monkeypatch, capsys):
    for name, value in {"QWEN3_8B": TINY, "DECODE_SHAPES": [(2, 5)], "SELECT_SHAPE": (2, 200)}.items():
        monkeypatch.setattr(speed, name, value)
    for name in "get_device_name", "reset_peak_memory_stats", "memory_allocated", "max_memory_allocated":
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    monkeypatch.setattr(speed, "DECODE_GOAL", 0)
    with pytest.raises(typer.Exit) as ending:
        speed.main(layers=2, repeats=1)
    (decode,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("decode, 2 x 5"))
    assert (ending.value.exit_code, decode.split()[-1]) == (1, "MISSED")
    assert [speed.Figure("decode", ours, 1, 1.15).missed for ours in (1.1, 1.2)] == [False, True]

    backend = cuda("bfloat16")
    monkeypatch.setattr(speed.StockModel, "_rotate", lambda self, x, positions: x)
    with pytest.raises(SystemExit, match="logits differ"):
        speed.model_figures(backend, TINY, random_graph(TINY, backend), batch=1, length=20, repeats=1)


@pytest.mark.parametrize(("dtype", "least", "most"), [("bfloat16", 5e-3, 0.2), ("float16", 5e-4, 0.025)])
def test_a_16_bit_types_error_is_that_of_its_rounding(cuda, tiny, dtype, least, most):
    assert least < error.logprob_errors(tiny, cuda(dtype), list(range(3, 15))).max() < most
