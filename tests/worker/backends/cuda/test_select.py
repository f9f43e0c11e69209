"""The fused selection against the CPU's, on the same logits."""

import random

import numpy as np
import pytest
import torch
import triton

from logitline_protocol.lines import Params
from logitline_worker.backends.cuda import sample
from logitline_worker.backends.picks import EDIT, MAX_TOP
from logitline_worker.sampling.pick import Draw, Pick, Report, SlotError
from logitline_worker.sampling.selection import select, select_batches
from tests.support.worker import cpu_backend

SIZE = 9001  # two whole blocks and a part


def outcomes(backend, logits, picks):
    buffer = backend.buffer(2 * len(picks), logits.shape[1]).fill_(float("nan"))
    buffer[: len(picks)] = logits
    return [found.text if isinstance(found, SlotError) else found for found in select(backend, buffer, picks)]


def assert_like_cpu(backend, logits, picks):
    everything = outcomes(backend, logits, picks)
    for found, expected in zip(everything, outcomes(cpu_backend(), logits, picks), strict=True):
        if isinstance(expected, str) or expected.scores is None:
            assert found == expected
            continue
        ours, theirs = found.scores, expected.scores
        assert (found.token, ours.rank, ours.top_ids) == (expected.token, theirs.rank, theirs.top_ids)
        assert found.top_ranks == expected.top_ranks
        values = [ours.logprob, *ours.top_logprobs, *ours.named_logprobs]
        assert max(values) <= 0
        wanted = [theirs.logprob, *theirs.top_logprobs, *theirs.named_logprobs]
        assert values == pytest.approx(wanted, abs=3e-6, rel=1e-6)
    return everything


def random_logits(rows, size=SIZE, seed=0):
    """Every second row is full of ties, and every third has -inf."""
    logits = torch.randn(rows, size, generator=torch.Generator().manual_seed(seed)) * 3
    logits[1::2].round_()
    logits[::3, 5::7] = -torch.inf
    return logits


def mask_of(ids, size=SIZE):
    flags = np.isin(np.arange(size + -size % 32), ids)
    return np.packbits(flags, bitorder="little").view(np.int32)


def random_pick(rng):
    named = tuple(rng.choices(range(SIZE), k=rng.choice([0, 3, 600])))
    report = Report(rng.choice(["raw", "scaled", "processed"]), rng.choice([0, 1, 5]), named)
    temperature = rng.choice([0, 0.6, 1, 1.7])
    if rng.random() < 0.15:
        return Pick(rng.randrange(SIZE), Report("scaled", report.top, named), temperature)
    filters = {"top_k": [0, 1, 40, 5000], "top_p": [1, 0.3, 0.9], "min_p": [0, 0.05]}
    draw = Draw(Params(**{name: rng.choice(values) for name, values in filters.items()}), rng.getrandbits(64))
    if rng.random() < 0.5:
        ids = rng.sample(range(SIZE), rng.choice([2, 700]))
        draw.edits = np.array([(i, rng.gauss(0, 3), 1.3, rng.choice([0, 0.5, np.inf])) for i in ids], EDIT)
    if rng.random() < 0.3:
        draw.mask = mask_of(rng.sample(range(SIZE), rng.choice([4, 3000])))
    if rng.random() < 0.2:
        draw.processor = lambda row: row.flip(0)
    return Pick(draw, report if rng.random() < 0.85 else None, temperature)


def test_a_mixed_batch_equals_the_cpu_and_each_pick_alone(cuda):
    rng, backend = random.Random(0), cuda("float32")
    logits, picks = random_logits(36), [random_pick(rng) for _ in range(36)]
    together = assert_like_cpu(backend, logits, picks)
    for row in range(3, 36, 8):
        assert outcomes(backend, logits[row : row + 1], [picks[row]]) == [together[row]]


def test_seeds_draw_the_same_tokens_as_on_the_cpu(cuda):
    rng = random.Random(1)
    picks = [
        Pick(Draw(Params(), key), None) for key in [0, 2**64 - 1, *(rng.getrandbits(64) for _ in range(22))]
    ]
    drawn = assert_like_cpu(cuda("float32"), (random_logits(1) / 3).expand(len(picks), -1), picks)
    assert len({outcome.token for outcome in drawn}) > 20


def test_the_longest_top_list_is_complete_even_where_one_lane_holds_the_best(cuda):
    logits = random_logits(2)[1:]
    logits[0, 17::4096] = torch.tensor([20.0, 21.0, 21.0])
    (found,) = assert_like_cpu(cuda("float32"), logits, [Pick(0, Report("raw", MAX_TOP, ()))])
    assert (found.scores.top_ids[:3], found.top_ranks[:3]) == ([4113, 8209, 17], [1, 1, 3])
    assert len(found.scores.top_ids) == MAX_TOP


@pytest.mark.parametrize(
    ("values", "params", "temperature", "kept"),
    [
        ([0.0, -0.0] * 4, {"top_p": 0.5}, 1, [0, 1, 2, 3]),
        ([0.0] * 8, {"top_p": 0.51}, 1, [0, 1, 2, 3, 4]),
        ([1, 2, 2, 2, 0], {"top_k": 2}, 1, [1, 2]),
        ([1, -np.inf, 3, -np.inf], {"top_k": 3}, 1, [2, 0]),
        ([1, 2, 3], {"top_p": 1e-12}, 1, [2]),
        ([3, 2, 3], {"min_p": 1}, 1, [0, 2]),
        ([-3e38, 1e-45, 3e-45, 0], {"top_k": 2}, 1, [2, 1]),
        ([1, 2, 2, -5], {"top_p": 0.9}, 1e-40, [1, 2]),
        ([1, 2, 2, -5], {"top_p": 0.7}, 1e40, [1, 2, 0]),
    ],
)
def test_filters_at_their_edges(cuda, values, params, temperature, kept):
    pick = Pick(Draw(Params(**params), 7), Report("processed", 8, (0,)), temperature)
    (found,) = assert_like_cpu(cuda("float32"), torch.tensor([values]).float(), [pick])
    assert found.scores.top_ids == kept


@pytest.mark.parametrize("params", [{"top_p": 0.9}, {"top_k": 40}])
def test_guesses_spare_most_passes_and_change_nothing(cuda, monkeypatch, params):
    if not triton.knobs.runtime.interpret:
        pytest.skip("only the interpreter can count them")
    passes, weigh, logits = [], sample._weigh, random_logits(1)
    monkeypatch.setattr(sample, "_weigh", lambda *arguments: passes.append(1) or weigh(*arguments))
    picks = [Pick(Draw(Params(**params), 1), Report("processed", 2, ()))]
    guessed, few = outcomes(cuda("float32"), logits, picks), len(passes)
    monkeypatch.setattr(sample, "_GUESSES", 0)
    assert outcomes(cuda("float32"), logits, picks) == guessed
    assert 2 * few <= len(passes) - few


def test_a_broken_row_fails_alone(cuda):
    logits = random_logits(6)
    logits[0, 8200], logits[1, 3], logits[2], logits[4, 9] = torch.nan, torch.inf, -torch.inf, torch.nan
    masks = [None, None, None, mask_of([]), mask_of([1, 2]), None]
    picks = [Pick(Draw(Params(top_p=0.9), 1, mask=mask), Report("raw", 2, (4,))) for mask in masks]
    found = assert_like_cpu(cuda("float32"), logits, picks)
    assert [isinstance(outcome, str) for outcome in found] == [True] * 5 + [False]


def test_batches_that_share_a_buffer_come_back_in_one_transfer(cuda, monkeypatch):
    backend, transfers = cuda("bfloat16"), []
    logits = torch.randn(2, 2, 100, generator=torch.Generator().manual_seed(0))
    picks = [[Pick(1, Report("raw", 3, (4, 5))), Pick(2, None)], [Pick(3, Report("raw", 1, (6,)))] * 2]
    expected = outcomes(backend, logits[0], picks[0]) + outcomes(backend, logits[1], picks[1])
    buffer, to_host = backend.buffer(2, 100), torch.Tensor.cpu

    def batches():
        for values, asked in zip(logits, picks, strict=True):
            yield buffer.copy_(values), asked
        # Counted from here, because the interpreter makes such calls at every launch.
        monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: transfers.append(1) or to_host(tensor))

    assert select_batches(backend, batches()) == expected
    assert len(transfers) == 1
