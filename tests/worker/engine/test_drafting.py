"""Draft models, on a clock that only the models' runs advance."""

import random

import pytest

from logitline_protocol.engine import LoadError
from logitline_worker.backends.cpu import backend as cpu
from logitline_worker.checkpoint.checkpoint import Checkpoint
from tests.support.adapters import write_adapter
from tests.support.gguf_files import convert, write_gguf, write_source
from tests.support.tiny_model import VOCABULARY, write_tiny_model
from tests.support.worker import ask, make_worker, request, run
from tests.worker.schedules import PROCESSORS, mixed_requests
from tests.worker.test_adapters import attach, on
from tests.worker.test_exactness import assert_any_schedule_gives, assert_resumes, solo_replies

STORY = request(range(3, 40), 120, seed=5, logprobs=2)


class Bench:
    """A worker with a draft model. A run takes its model's `seconds`: some for itself, and some for a row."""

    def __init__(self, monkeypatch, target, draft, **settings):
        self.now, self.seconds = 0.0, {"draft": (0.05, 0.005), "target": (1.0, 0.02)}
        self.rows = {"draft": [], "target": []}
        names, compile_model = iter(self.rows), cpu.CpuBackend.compile
        monkeypatch.setattr(
            cpu.CpuBackend,
            "compile",
            lambda *given: self._timed(compile_model(*given), next(names, "target")),
        )
        settings |= {"draft_model": Checkpoint(str(draft), print), "clock": lambda: self.now}
        self.worker = make_worker(target, processors=PROCESSORS, **settings)
        monkeypatch.setattr(cpu.CpuBackend, "compile", compile_model)

    def _timed(self, model, name):
        extend = model.extend

        def timed(spans):
            self.rows[name].append(rows := sum(len(span.tokens) for span in spans))
            self.now += self.seconds[name][0] + rows * self.seconds[name][1]
            extend(spans)

        model.extend = timed
        return model

    def run(self, *requests):
        """Afterwards, `rows` has the runs that they took."""
        self.now, self.rows = 0.0, {"draft": [], "target": []}
        return run(self.worker, requests)

    @property
    def steps(self):
        return len(self.rows["target"])

    @property
    def drafting_share(self):
        each, a_row = self.seconds["draft"]
        return sum(each + rows * a_row for rows in self.rows["draft"]) / self.now


@pytest.fixture
def bench(monkeypatch, tiny):
    return lambda target=tiny, draft=tiny, **settings: Bench(monkeypatch, target, draft, **settings)


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("stranger"), seed=1)


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0, "frequency_penalty": 2},
        {"temperature": 1.5, "top_k": 40},
        {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.5, "bias": ((7, 2.0),)},
        {"allowed": tuple(range(100)), "stop_ids": (1, 2, 3), "min_tokens": 120},
    ],
)
def test_a_models_drafts_for_itself_all_come_true_under_any_rules(bench, tiny, params):
    begin, own = request(range(3, 40), 120, seed=1, logprobs=2, **params), bench()
    assert own.run(begin) == solo_replies(tiny, [begin])
    assert own.steps < 30


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_5_text"])
def test_no_reply_changes_in_any_schedule_with_any_kind_of_cache_on_either_side(bench, tmp_path, family):
    model = write_tiny_model(tmp_path, family)
    requests = [STORY, *mixed_requests(3)]
    expected = solo_replies(model, requests)
    own = bench(model, model, step_tokens=16, kv_tokens=256, slots=3)
    for seed in range(2):
        assert_any_schedule_gives(expected, own.worker, requests, random.Random(seed))
    assert_resumes(own.worker, STORY, expected[0], 50)
    own.worker.flush()
    assert own.run(STORY) == expected[:1]
    assert own.steps < 45
    memory = own.worker._drafting._model._memory
    assert all(part.available == part.total for part in memory.parts.values())


def test_a_steps_sequences_are_drafted_for_in_one_batch_and_survive_preemption(bench, tiny):
    requests = [request(range(start, start + 20), 120, seed=start) for start in (1, 30)]
    own = bench(kv_tokens=224)
    assert own.run(*requests) == solo_replies(tiny, requests)
    assert own.worker.status().preemptions and own.steps < 70
    assert own.rows["draft"].count(2) > 30


def test_a_grammar_is_drafted_for(bench, tiny):
    begin, own = request([1, 2], 60, seed=1, logprobs=1, grammar_kind="regex", grammar="[^z]{400}"), bench()
    plain = make_worker(tiny, speculation=False)
    assert own.run(begin) == run(plain, [begin])
    assert own.steps < 55


def test_adapters_and_new_weights_keep_their_replies_and_the_fingerprint(bench, tiny, stranger, tmp_path):
    own, plain = bench(stranger, tiny), make_worker(tiny, speculation=False)
    own.worker.load(str(tiny), "updated")
    assert own.worker.ready.fingerprint == plain.ready.fingerprint
    folder = write_adapter(tmp_path, tiny)
    [digest] = {attach(worker, folder) for worker in (own.worker, plain)}
    requests = [STORY, on(digest, STORY)]
    assert run(own.worker, requests) == run(plain, requests)
    assert own.worker.status().steps < 120


def test_many_streams_cost_no_run_of_the_draft_model(bench):
    own = bench()
    own.run(*(request([seed], 30, seed=seed) for seed in range(8)))
    assert own.rows["draft"] == []


def test_a_draft_model_that_is_seldom_right_is_only_probed_until_it_is_right_again(bench, tiny, stranger):
    own = bench(tiny, stranger)
    for seed in range(2):
        own.run(request([1, 2], 150, seed=seed, temperature=0.3, frequency_penalty=2))
    assert 0 < own.drafting_share < 0.025
    own.run(request([1, 2], 300, seed=1, temperature=100))  # where the noise alone decides
    assert own.steps < 120


def test_a_draft_model_that_is_too_slow_is_only_probed_until_it_is_fast_again(bench):
    own = bench()
    own.seconds["draft"] = 2.0, 0.005
    for seed in range(2):
        own.run(request([1, 2], 200, seed=seed))
    assert own.drafting_share < 0.03
    own.seconds["draft"] = 0.05, 0.005
    own.run(request([1, 2], 400, seed=3))
    assert own.steps < 250


def test_a_long_prompt_is_caught_up_with_in_chunks_and_only_for_a_long_reply(bench):
    own, prompt = bench(step_tokens=64), random.Random(0).choices(range(VOCABULARY), k=400)
    own.run(request(prompt, 4, seed=1))
    assert own.rows["draft"] == []
    own.run(request(prompt, 100, seed=1))
    assert own.rows["draft"][:6] == [64] * 6 and own.steps < 40
    own.run(request(prompt, 20, seed=2))
    assert max(own.rows["draft"]) <= 2, "the prompt is in its cache"


def test_a_copy_is_left_to_lookup(bench):
    own = bench()
    own.run(request([9] * 10, 400, allowed=(9,)))
    assert own.steps < 60 and len(own.rows["draft"]) < 30


@pytest.mark.parametrize(("target_size", "draft_size"), [(VOCABULARY, 400), (400, VOCABULARY)])
def test_vocabularies_may_be_padded_differently(bench, tmp_path, target_size, draft_size):
    target, draft = (write_tiny_model(tmp_path / str(n), vocab_size=n) for n in (target_size, draft_size))
    rules = {"bias": ((target_size - 1, 1.0),), "allowed": tuple(range(5, target_size))}
    begin = request([target_size - 1, 4], 120, seed=1, temperature=100, logprobs=1, **rules)
    own = bench(target, draft)
    assert own.run(begin) == solo_replies(target, [begin])
    assert own.steps < 70


def test_drafts_end_with_the_draft_models_context(bench, tiny, tmp_path):
    own = bench(tiny, write_tiny_model(tmp_path, max_position_embeddings=100))
    assert own.run(STORY) == solo_replies(tiny, [STORY])
    assert 55 < own.steps < 85


def test_a_quantized_file_drafts_for_floats(bench, tmp_path):
    source = write_source(tmp_path, "llama")
    own = bench(source, write_gguf(tmp_path / "draft.gguf", *convert(source), "Q8_0"))
    assert own.run(STORY) == solo_replies(source, [STORY])
    assert own.steps < 50


def test_a_draft_model_that_gives_nan_fails_nobody(bench, tiny):
    own = bench()
    model = own.worker._drafting._model.runner._model
    read = model.read
    model.read = lambda spans: read(spans).fill_(float("nan"))
    assert own.run(STORY) == solo_replies(tiny, [STORY])
    assert 0 < len(own.rows["draft"]) < 80


def test_another_tokenizer_or_an_unknown_family_is_refused_by_name(bench, tiny, tmp_path):
    draft = write_tiny_model(tmp_path / "other")
    config, tokenizer = draft / "config.json", draft / "tokenizer.json"
    config.write_text(config.read_text().replace("llama", "mamba"))
    with pytest.raises(LoadError, match=r"the draft model \S+other cannot be used: .*mamba"):
        bench(tiny, draft)
    tokenizer.write_text(tokenizer.read_text().replace("<|start|>", "<|begin|>"))
    with pytest.raises(LoadError, match=r"the draft model \S+other has another tokenizer"):
        bench(tiny, draft)


def test_both_caches_share_the_room(bench, tiny, monkeypatch):
    def cached_bytes(worker):
        runners = [worker._runner, *([worker._drafting._model.runner] if worker._drafting else [])]
        return sum(runner._cache.units["pages"].nbytes for runner in runners)

    monkeypatch.setattr(cpu.CpuBackend, "cache_bytes", lambda *_: 8 << 20)
    worker = bench(kv_tokens=None).worker
    assert 7 << 20 < cached_bytes(worker) <= 8 << 20
    assert len(ask(worker, [1], 9).tokens) == 9
    rooms = iter([8 << 20, 1 << 19])  # before and after the target's weights
    monkeypatch.setattr(cpu.CpuBackend, "cache_bytes", lambda *_: next(rooms))
    with pytest.raises(LoadError, match="draft model's cache"):
        bench(kv_tokens=None)
