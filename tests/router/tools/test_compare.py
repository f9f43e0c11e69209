import asyncio
import json
import math
import random

import numpy as np
import pytest

from logitline.tools.compare.divergence import Known, divergence
from logitline.tools.compare.models import Cores
from logitline.tools.compare.statistics import Histogram, Mean
from logitline_protocol.fake import FakeModel
from tests.support.scoring import CLEAN, lines_of, relay
from tests.support.server import fake_engines, to_toml
from tests.support.training import write_adapter

VOCAB = 40


def dense_kl(base, other):
    return float(np.sum(np.exp(base) * (base - other)))


def top(logprobs, k):
    known = {int(token): float(np.float32(logprobs[token])) for token in np.argsort(-logprobs)[:k]}
    return Known(known, min(known.values()))


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum())


@pytest.fixture
def compare(job, logitline):
    def run(*flags, base=job.url, other=job.url):
        job.code, out, job.err = logitline("compare", base, other, job.source, "--top-k", 4, *flags)
        return json.loads(out) if "--json" in flags else out

    return run


@pytest.fixture
def adapter(tools_server, tmp_path):
    tools_server.call(
        "/load_lora_adapter", {"lora_name": "c", "lora_path": write_adapter(tmp_path / "c", "c")}
    )
    yield "c"
    tools_server.call("/unload_lora_adapter", {"lora_name": "c"})


def test_kl_rises_to_the_dense_value_as_more_tokens_are_known():
    generator = np.random.default_rng(1)
    logits = generator.normal(0, 3, 2000)
    base, other = log_softmax(logits), log_softmax(logits + generator.normal(0, 0.3, 2000))

    found = [divergence(top(base, k), top(other, k)) for k in (4, 40, 400, 2000)]
    kls, tails = zip(*found, strict=True)
    assert kls == tuple(sorted(kls)) and kls[0] < 0.9 * kls[-1]
    assert kls[-1] == pytest.approx(dense_kl(base, other), rel=1e-5)
    assert tails[0] > 0.1 and tails[-1] < 1e-6


def test_kl_never_exceeds_the_dense_value_and_sees_a_token_that_left_the_top():
    generator = np.random.default_rng(1)
    for _ in range(300):
        logits = generator.normal(0, generator.uniform(0.1, 4), 30)
        base, other = (
            log_softmax(logits),
            log_softmax(logits + generator.normal(0, generator.uniform(0, 3), 30)),
        )
        k = generator.integers(16, 30)
        assert divergence(top(base, k), top(other, k))[0] <= dense_kl(base, other) * 1.001 + 1e-6
    logits = -np.arange(100) / 100
    base, other = log_softmax(np.append(logits, 9)), log_softmax(np.append(logits, -1))
    assert divergence(top(base, 10), top(other, 10))[0] > 0.6 * dense_kl(base, other)


def test_the_standard_error_is_the_spread_of_means_when_a_rows_tokens_move_together():
    generator, means = random.Random(1), []
    for _ in range(200):
        means.append(mean := Mean())
        for _ in range(40):
            shift = generator.gauss(0, 1)
            mean.add_row([shift + generator.gauss(0, 1) for _ in range(generator.randrange(1, 20))])
    spread = np.std([mean.value for mean in means])
    assert np.mean([mean.standard_error for mean in means]) == pytest.approx(spread, rel=0.12)


def test_one_long_row_has_its_error_from_blocks():
    values, mean = np.random.default_rng(1).normal(size=(10, 64)), Mean()
    mean.add_row(values.ravel().tolist())
    assert mean.standard_error == pytest.approx(values.mean(1).std(ddof=1) / math.sqrt(10))


def test_percentiles_have_three_digits():
    values, histogram = np.random.default_rng(1).lognormal(-5, 3, 3001), Histogram()
    histogram.add(values)
    for share in 500, 990, 999:
        assert histogram.percentile(share) == float(
            f"{np.quantile(values, share / 1000, method='inverted_cdf'):.3g}"
        )


def test_the_figures_are_those_of_the_dense_distributions(job, compare, tmp_path):
    generator = random.Random(1)
    rows = [[generator.randrange(VOCAB) for _ in range(generator.randrange(2, 9))] for _ in range(30)]
    job.source.write_bytes(lines_of(*({"input_ids": ids} for ids in rows)))
    configs, dense = {}, {}
    for name in "base", "other":
        configs[name] = tmp_path / f"{name}.toml"
        configs[name].write_text(
            to_toml({"replicas": [fake_engines("--vocab", VOCAB, "--fingerprint", name)]})
        )
        model = FakeModel(name, VOCAB)
        dense[name] = np.array(
            [
                model.scores(ids[:at], 0, 0, range(VOCAB)).named_logprobs
                for ids in rows
                for at in range(1, len(ids))
            ]
        )
    report = compare("--json", "--top-k", VOCAB, "--moved", 3, **configs)

    places = [(number, at) for number, ids in enumerate(rows, 1) for at in range(1, len(ids))]
    own = range(len(places)), [token for ids in rows for token in ids[1:]]
    base, other = dense.values()
    kls, losses = np.array(list(map(dense_kl, base, other))), base[own] - other[own]
    residuals = np.bincount([number for number, _ in places], losses - losses.mean())
    error = math.sqrt((residuals**2).sum() * 30 / 29) / len(places)
    assert report["other"] == {
        "name": str(configs["other"]),
        "fingerprint": "other",
        "perplexity": pytest.approx(math.exp(-other[own].mean())),
    }
    assert report["perplexity_change"] == pytest.approx(math.expm1(losses.mean()))
    assert report["perplexity_change_error"] == pytest.approx(math.exp(losses.mean()) * error)
    assert report["kl"]["mean"] == pytest.approx(kls.mean(), rel=1e-4)
    assert report["kl"]["percentiles"]["90"] == pytest.approx(
        np.quantile(kls, 0.9, method="inverted_cdf"), rel=5e-3
    )
    assert 0 < report["top1_agreement"] == np.mean(base.argmax(1) == other.argmax(1))
    assert [(each["row"], each["position"]) for each in report["moved"]] == [
        places[at] for at in np.argsort(-kls)[:3]
    ]


def test_a_model_against_itself_gives_exactly_0(job, compare, tmp_path):
    report = compare("--json", "--plot", tmp_path / "plot.png")
    kl = report["kl"]
    assert job.code == 1 and "in.jsonl:3: " in job.err and report["tokens"] > 40
    assert {report["perplexity_change"], report["perplexity_change_error"], kl["mean"], kl["max"]} == {0}
    assert (report["top1_agreement"], report["moved"]) == (1, [])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_an_interrupted_comparison_resumes_to_the_same_rows_report_and_plot(job, compare, adapter, tmp_path):
    job.source.write_bytes(CLEAN + lines_of({"prompt": "a", "chosen": " b\x1b[2J", "rejected": " c"}))
    plot = tmp_path / "plot.svg"
    flags = "--lora", adapter, "--output", job.target, "--plot", plot, "--moved", 99
    table, rows, picture = compare(*flags), job.target.read_bytes(), plot.read_bytes()
    assert (
        "lower bound" in table and "chosen" in table and "\x1b" not in table and b"percentile 99" in picture
    )
    job.target.write_bytes(rows[: len(rows) // 2])
    assert (compare(*flags), job.target.read_bytes(), plot.read_bytes()) == (table, rows, picture)
    compare("--output", job.target)
    assert job.code == 2 and "the same model and adapter" in job.err


def test_models_with_different_tokens_are_refused(job, compare, tools_server):
    def rename(body, reply):
        reply["meta_info"]["input_token_logprobs"][-1][2] = "another"

    with relay(tools_server, rename) as url:
        assert compare(other=url) == ""
    assert job.code == 2 and "the same tokenizer" in job.err


def test_what_cannot_give_a_report_is_refused(job, compare):
    compare("--plot", "plot.bmp")
    assert job.code == 2 and ".png" in job.err
    job.source.write_text("{}")
    compare()
    assert job.code == 2 and "nothing to compare" in job.err


async def test_two_engines_never_run_at_once_but_one_runs_many_calls():
    cores, running, seen = Cores(), [], set()

    async def row(number):
        for owner in "abab":
            async with cores.held_by(owner):
                running.append(owner)
                seen.add("".join(running))
                for _ in range(number):
                    await asyncio.sleep(0)
                running.remove(owner)

    await asyncio.gather(*map(row, (10, 20, 30, 40)))
    assert {"aaaa", "bbbb"} <= seen and all(len(set(each)) == 1 for each in seen)
