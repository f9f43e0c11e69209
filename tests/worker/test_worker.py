import json

import pytest
import torch
from tokenizers import Tokenizer

from logitline_protocol.engine import LoadError
from logitline_worker.sampling.processors import load_processors
from tests.support.tiny_model import END_ID, write_tiny_model
from tests.support.worker import alone, ask, cpu_backend, make_worker, request, run
from tests.worker.schedules import PROCESSORS, mixed_requests

NEIGHBOUR = request([4, 5, 6], 8, seed=1, logprobs=2)


def assert_fails_alone(worker, begin, code, words):
    expected = alone(worker, NEIGHBOUR)
    failed, neighbour = run(worker, [begin, NEIGHBOUR])
    assert (failed.reason, neighbour) == (code, expected)
    assert words in failed.end.text


def test_masking_every_token_fails_that_request_alone(worker):
    begin = request([1], 4, allowed=(2,), stop_ids=(2,), min_tokens=2)
    assert_fails_alone(worker, begin, "numeric", "every token is masked")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda logits, params: 1 / 0, "ZeroDivisionError"),
        (lambda logits, params: logits * torch.nan, "NaN"),
        (lambda logits, params: logits[0], "shape"),
        (lambda logits, params: None, "NoneType"),
        (lambda logits, params: logits.to_sparse(), "cannot be read"),
        (lambda logits, params: logits.to("meta"), "cannot be read"),
    ],
)
def test_a_broken_processor_fails_its_own_request(tiny, call, words):
    worker = make_worker(tiny, processors={"broken": lambda: call})
    assert_fails_alone(worker, request([1], 4, processor="broken"), "processor", words)


class Force:
    """Keeps state and changes its arguments, as careless processors do."""

    calls = 0

    def __call__(self, logits, params):
        position = len(params[0]["__req__"].output_ids) + self.calls
        self.calls += 1
        logits[0, params[0].pop("ids")[position]] += 1000
        return logits


def test_a_processor_shares_no_state_and_leaves_raw_logprobs_alone(tiny):
    worker, forced = make_worker(tiny, processors={"force": Force}), [9, 8, 7, 6]
    params = {"processor": "force", "processor_params": json.dumps({"ids": forced}), "logprobs": 1}
    *choices, neighbour = run(worker, [*(request([1], 4, choice=n, **params) for n in range(3)), NEIGHBOUR])
    assert [choice.tokens for choice in choices] == [forced] * 3
    assert choices[0].scores == ask(worker, [1, *forced], 0, prompt_logprobs=1).prompt_scores
    assert neighbour == alone(worker, NEIGHBOUR)


def test_processors_load_from_a_file_or_a_module_in_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "my_rules.py").write_text(
        "class Rule:\n    def __call__(self, logits, params):\n        return logits\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [])
    loaded = load_processors({"a": "my_rules.py:Rule", "b": "my_rules:Rule"})
    assert [kind.__name__ for kind in loaded.values()] == ["Rule", "Rule"]
    with pytest.raises(LoadError, match="processor c cannot be loaded from my_rules:Other"):
        load_processors({"c": "my_rules:Other"})


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        ("regex", "(a"),
        ("json_schema", '{"type": "colour"}'),
        ("json_schema", "{"),
        ("choice", "3"),
        ("choice", "[]"),
    ],
)
def test_a_grammar_that_does_not_compile_fails_alone(worker, kind, source):
    assert_fails_alone(
        worker, request([1], 4, grammar_kind=kind, grammar=source), "grammar", "cannot be compiled"
    )


@pytest.mark.parametrize("seed", range(4))
def test_output_follows_a_grammar_to_its_end(worker, tiny, seed):
    def text(kind, source):
        settings = {"grammar_kind": kind, "grammar": json.dumps(source), "stop_ids": (END_ID,)}
        reply = ask(worker, [5], 400, seed=seed, **settings)
        assert reply.reason == "stop"
        return Tokenizer.from_file(str(tiny / "tokenizer.json")).decode(reply.tokens)

    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    assert json.loads(text("json_schema", schema | {"additionalProperties": False})) in (
        {"ok": True},
        {"ok": False},
    )
    choices = ['say "yes"', "naïve 🙂"]
    assert text("choice", choices) in choices


def test_seeds_and_choices_never_share_a_sample(worker):
    requests = [request([5], 12, seed=seed, choice=choice) for seed in (0, 1) for choice in range(4)]
    assert len({tuple(reply.tokens) for reply in run(worker, requests)}) == 8


def test_a_prompt_as_long_as_the_context_is_scored_and_continued(worker):
    reply = ask(worker, [n % 300 for n in range(worker.ready.ctx)], 1, logprobs=0, prompt_logprobs=0)
    assert (len(reply.prompt_scores), len(reply.scores)) == (worker.ready.ctx - 1, 1)


def test_a_reply_that_filled_the_whole_cache_resumes_after_its_last_token(tiny):
    worker = make_worker(tiny, kv_tokens=64)
    whole = ask(worker, range(60), 5, prompt_logprobs=1)
    rest = ask(worker, [*range(60), *whole.tokens], 5, prompt_logprobs=1, resume=5)
    assert (rest.prompt_scores, rest.tokens, rest.reason) == (whole.prompt_scores, [], "length")


def test_a_failed_request_leaves_no_scores_behind_for_other_tokens(worker):
    scoring = request([1, 2, 3, 9, 9, 6, 7], 0, prompt_logprobs=1, prompt_start=5)
    expected = alone(worker, scoring)
    worker.flush()
    ask(worker, [1, 2, 3], 1)
    masked = {"allowed": (2,), "stop_ids": (2,), "min_tokens": 1}
    assert ask(worker, [1, 2, 3, 4, 5, 6, 7], 1, prompt_logprobs=1, **masked).reason == "numeric"
    ask(worker, scoring.ids, 1)
    assert run(worker, [scoring]) == [expected]


def test_the_tokens_before_an_error_do_not_depend_on_drafts(tiny):
    endless = {"grammar_kind": "regex", "grammar": "#{30}", "stop_ids": (END_ID,), "min_tokens": 40}
    drafted, plain = (ask(make_worker(tiny, speculation=on), [1], 40, **endless) for on in (True, False))
    assert drafted == plain
    assert (len(plain.tokens), plain.reason) == (30, "numeric")


@pytest.mark.parametrize("step", [0, 3, 30], ids=["queued", "in prefill", "in decode"])
def test_a_cancel_in_any_state_frees_the_slot(tiny, step):
    requests = [request(range(50), 400), request(range(50), 400, beams=2)]
    replies = run(make_worker(tiny, step_tokens=7), requests, cancels={0: step, 1: step})
    assert [reply.reason for reply in replies] == ["cancel", "cancel"]
    assert bool(replies[0].tokens) == (step == 30)


def test_kept_prompt_logprobs_are_not_selected_again(tiny, monkeypatch):
    backend, rows = cpu_backend(), []
    worker, select = make_worker(tiny), backend.select
    monkeypatch.setattr(
        backend, "select", lambda logits, table: rows.append(len(table.picks)) or select(logits, table)
    )
    run(worker, [request([*range(100), 200 + n, 7], 0, prompt_logprobs=1) for n in range(4)])
    assert sum(rows) == 99 + 4 * 2


def test_no_request_compiles_a_kernel(tiny):
    replies = run(make_worker(tiny, processors=PROCESSORS), mixed_requests(0))
    assert {reply.end.compiled for reply in replies} == {0}


def test_the_compilation_count_is_measured(worker):
    import numba

    worker.begin(NEIGHBOUR)
    numba.njit(lambda: 1)()
    worker.stop(NEIGHBOUR.slot)
    assert worker.step()[0].compiled == 1


def test_new_weights_change_the_fingerprint_and_void_the_cache(worker, tmp_path):
    begin, before = request(range(70), 4, logprobs=1, prompt_logprobs=1), worker.ready
    old = run(worker, [begin])
    other = write_tiny_model(tmp_path, seed=1, dtype=torch.float32)
    worker.load(str(other), "v2")
    fresh = make_worker(other, kv_tokens=256, slots=2)
    assert run(worker, [begin]) == run(fresh, [begin]) != old
    assert before.fingerprint != worker.ready.fingerprint == fresh.ready.fingerprint
    assert worker.ready.weight_version == "v2"


@pytest.mark.parametrize("damage", ["shape", "truncated"])
def test_a_bad_checkpoint_leaves_the_old_weights_serving(worker, tmp_path, damage):
    before = worker.ready, alone(worker, NEIGHBOUR)
    write_tiny_model(tmp_path, seed=1, **({"num_hidden_layers": 3} if damage == "shape" else {}))
    if damage == "truncated":
        weights = tmp_path / "model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(LoadError):
        worker.load(str(tmp_path), "v2")
    assert (worker.ready, alone(worker, NEIGHBOUR)) == before
