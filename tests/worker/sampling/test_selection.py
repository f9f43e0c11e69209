"""The fused kernel against a plain float64 reading of the rules."""

import math
from collections import Counter

import numpy as np
import pytest
import torch

from logitline_protocol.lines import Params
from logitline_protocol.shared import shared
from logitline_worker.backends.picks import MAX_TOP, MIX_FIRST, MIX_SECOND
from logitline_worker.sampling import sampler
from logitline_worker.sampling.pick import Draw, Pick, Report, SlotError
from logitline_worker.sampling.sampler import Sampler
from logitline_worker.sampling.selection import build_table, select
from tests.support.worker import cpu_backend

SIZE = 5003
PROMPT, OUTPUT = [3, 4, 5], [5, 6, 6, 7]


def answers(rows, picks):
    backend = cpu_backend()
    logits = backend.buffer(2 * len(picks), len(rows[0]))
    logits[: len(picks)] = torch.tensor(np.array(rows))
    return select(backend, logits, picks)


def logits_of(kind, seed=0):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 3, SIZE).astype(np.float32)
    logits[3:8] = 9, -9, 8, 10, 7.5
    if kind == "tied":
        logits = np.round(logits)
    if kind == "masked":
        logits[8:][rng.random(SIZE - 8) < 0.9] = -np.inf
    return logits


def log_softmax(values):
    return torch.tensor(values, dtype=torch.float64).log_softmax(0).numpy()


def processed(logits, params):
    values = logits.copy()
    for token, bias in params.bias:
        values[token] += bias
    for token in set(PROMPT + OUTPUT):
        values[token] *= 1 / params.repetition_penalty if values[token] > 0 else params.repetition_penalty
    for token, count in Counter(OUTPUT).items():
        values[token] -= count * params.frequency_penalty + params.presence_penalty
    if params.allowed:
        values[np.setdiff1d(np.arange(SIZE), params.allowed)] = -np.inf
    if len(OUTPUT) < params.min_tokens:
        values[list(params.stop_ids)] = -np.inf
    values = values.astype(np.float64) / (params.temperature or 1)
    order = np.argsort(-values, kind="stable")
    values[order[params.top_k or SIZE :]] = -np.inf
    if params.top_p < 1:
        mass = np.cumsum(np.exp(log_softmax(values))[order])
        values[order[np.searchsorted(mass, params.top_p) + 1 :]] = -np.inf
    values[np.exp(values - values.max()) < params.min_p] = -np.inf
    return values


def gumbel_noise(key):
    def mix(h):
        h = (h ^ h >> 16) * np.uint32(MIX_FIRST)
        h = (h ^ h >> 13) * np.uint32(MIX_SECOND)
        return h ^ h >> 16

    hashes = mix(mix(np.arange(SIZE, dtype=np.uint32) + np.uint32(key & 0xFFFFFFFF)) ^ np.uint32(key >> 32))
    return -np.log(-np.log1p(-(hashes + 0.5) / 2**32))


def assert_reports(picked, values, report):
    expected, scores = log_softmax(values), picked.scores
    best = [token for token in np.argsort(-values, kind="stable")[: report.top] if values[token] > -np.inf]
    assert scores.top_ids == best
    assert picked.top_ranks == [1 + (values > values[token]).sum() for token in best]
    assert scores.rank == 1 + (values > values[picked.token]).sum()
    found = [scores.logprob, *scores.top_logprobs, *scores.named_logprobs]
    assert found == pytest.approx(expected[[picked.token, *best, *report.named_ids]], abs=1e-5)
    assert max(found) <= 0


@pytest.mark.parametrize("kind", ["plain", "tied", "masked"])
@pytest.mark.parametrize("top", [0, 1, 600, MAX_TOP])
def test_a_given_token_gets_its_logprob_rank_top_and_named_ids(kind, top):
    logits, report = logits_of(kind), Report("raw", top, (0, SIZE - 1, 9, 9))
    assert_reports(answers([logits], [Pick(5, report)])[0], logits.astype(np.float64), report)


@pytest.mark.parametrize("kind", ["plain", "tied", "masked"])
@pytest.mark.parametrize("mode", ["raw", "scaled", "processed"])
@pytest.mark.parametrize(
    "rules",
    [
        {"temperature": 0, "top_k": 4},
        {"temperature": 0.5, "top_p": 0.8},
        {"temperature": 4, "top_p": 0.6},
        {"top_p": 1e-9},
        {"top_k": 1},
        {"top_k": 40, "temperature": 2},
        {"top_k": 900, "top_p": 0.99},
        {"top_k": SIZE + 1, "min_p": 0.01},
        {"top_k": 300, "top_p": 0.9, "min_p": 0.2, "temperature": 2},
        {
            "repetition_penalty": 2,
            "frequency_penalty": 0.5,
            "presence_penalty": 0.25,
            "bias": ((4, 20), (2, -1)),
        },
        {"allowed": (4, 6, 31, 32, SIZE - 1), "min_tokens": 5, "stop_ids": (6,), "top_k": 20},
    ],
)
def test_a_draw_and_its_logprobs_follow_the_rules(kind, mode, rules):
    for seed in range(3):
        logits = logits_of(kind, seed)
        params = Params(seed=seed, logprobs=MAX_TOP if seed else 3, mode=mode, ids=(4, 6, 100), **rules)
        [pick] = Sampler(params, PROMPT, SIZE).picks(PROMPT + OUTPUT, [])
        [picked] = answers([logits], [pick])
        values = processed(logits, params)
        assert picked.token == np.argmax(
            values + gumbel_noise(pick.choice.key) if params.temperature else values
        )
        raw = logits.astype(np.float64)
        reported = {"raw": raw, "scaled": raw / (params.temperature or 1), "processed": values}
        assert_reports(picked, reported[mode], pick.report)


@pytest.mark.parametrize("vary", ["seed", "choice", "prompt"])
def test_samples_follow_the_distribution(vary):
    draws, logits = 20_000, np.linspace(0, 3, 41, dtype=np.float32)
    picks = []
    for n in range(draws):
        params, prompt = (
            Params(temperature=0.8, **({} if vary == "prompt" else {vary: n})),
            [n * (vary == "prompt")],
        )
        picks += Sampler(params, prompt, 41).picks(prompt, [])
    counts = np.bincount([picked.token for picked in answers([logits] * draws, picks)], minlength=41)

    def chi_square(temperature):
        expected = draws * np.exp(log_softmax(logits / temperature))
        return ((counts - expected) ** 2 / expected).sum()

    critical = 73.4  # 40 degrees of freedom, p = 0.001
    assert chi_square(0.8) < critical < chi_square(0.9)


def test_a_long_tail_is_not_lost_beside_a_likely_token():
    logits = np.full(131_072, -17.5, np.float32)
    logits[0] = 0
    [picked] = answers([logits], [Pick(0, Report("raw", 0, ()))])
    assert picked.scores.logprob == pytest.approx(-math.log1p(131_071 * math.exp(-17.5)), abs=2e-6)


@pytest.mark.parametrize("temperature", [1e-300, 1e38])
def test_extreme_temperatures_give_numbers(temperature):
    pick = Pick(Draw(Params(top_p=0.5, top_k=99, min_p=0.1), 7), Report("processed", 2, ()), temperature)
    [picked] = answers([logits_of("masked")], [pick])
    assert -5 < picked.scores.logprob <= 0


@pytest.mark.parametrize(("value", "named"), [(np.nan, "NaN"), (np.inf, "NaN"), (-np.inf, "masked")])
def test_a_row_without_a_distribution_fails_alone(value, named):
    broken, pick = np.full(SIZE, -np.inf, np.float32), Pick(Draw(Params(), 1), None)
    broken[77] = value
    failure, neighbour = answers([broken, logits_of("plain")], [pick, pick])
    assert isinstance(failure, SlotError)
    assert named in failure.text
    assert [neighbour] == answers([logits_of("plain")], [pick])


@pytest.mark.parametrize("mode", ["raw", "processed"])
@pytest.mark.parametrize("rules", [{}, {"repetition_penalty": 1.3, "frequency_penalty": 0.5}])
def test_a_large_bias_is_held_once_and_gives_the_bits_of_edits(monkeypatch, mode, rules):
    amounts = np.random.default_rng(0).normal(size=SIZE).tolist()
    bias, stop_ids = shared(tuple(enumerate(amounts))[::2]), shared(tuple(range(300)))
    params = Params(bias=bias, stop_ids=stop_ids, min_tokens=9, logprobs=MAX_TOP, mode=mode, **rules)
    rows = [np.random.default_rng(seed).normal(size=SIZE).astype(np.float32) for seed in range(4)]

    def picks():
        return [Sampler(params, PROMPT, SIZE).picks(PROMPT + OUTPUT, [])[0] for _ in rows]

    dense = picks()
    assert len({(id(pick.choice.bias), id(pick.choice.mask)) for pick in dense}) == 1
    assert len(build_table(dense, range(4)).edits) <= 4 * len(PROMPT + OUTPUT)
    monkeypatch.setattr(sampler, "_MOST_BIAS_EDITS", SIZE)
    assert len(build_table(picks(), range(4)).edits) >= 4 * len(bias)
    assert answers(rows, dense) == answers(rows, picks())
