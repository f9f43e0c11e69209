"""Qwen3-8B's shape on a GPU. The interpreter runs the same code at a tiny shape."""

import random

import pytest
import torch
import typer
from msgspec.structs import replace

from benchmarks.gpu import error, speed, timing
from benchmarks.gpu.check import MISSED_GOAL
from benchmarks.gpu.random_model import INTERPRETED, QWEN3_8B, TINY, compile_with_cache, random_graph
from logitline_worker.backends.interface import Span
from logitline_worker.graph.state import pages_for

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
    monkeypatch.setattr(speed, "DECODE_GOAL", 0)
    with pytest.raises(typer.Exit) as ending:
        speed.main("decode")
    (decode,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("decode, 2 x 5"))
    assert (ending.value.exit_code, decode.split()[-1]) == (MISSED_GOAL, "MISSED")
    met, missed = (timing.Figure("decode", ours, 1, timing.Load(11, 22), 1.15) for ours in (1.1, 1.2))
    assert met.line(timing.Load(20, 100)).split()[-6:] == ["1.10x", "50%", "20%", "goal", "1.15x", "met"]
    assert missed.missed

    monkeypatch.setattr(speed.StockModel, "_rotate", lambda self, x, positions: x)
    with pytest.raises(SystemExit, match="logits differ"):
        speed.Rivals(cuda("bfloat16"), TINY, random_graph(TINY, cuda("bfloat16")), 1, 20).prefill(repeats=1)


@pytest.mark.parametrize(("dtype", "least", "most"), [("bfloat16", 5e-3, 0.2), ("float16", 5e-4, 0.025)])
def test_a_16_bit_types_error_is_that_of_its_rounding(cuda, tiny, dtype, least, most):
    assert least < error.logprob_errors(tiny, cuda(dtype), list(range(3, 15))).max() < most
