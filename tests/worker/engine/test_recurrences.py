"""What a hybrid's snapshots save, through a real worker. test_exactness.py checks its bits."""

import pytest

from tests.support.tiny_model import write_tiny_model
from tests.support.worker import ask, make_worker, request, run

PROMPT = list(range(200))


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_tiny_model(
        tmp_path_factory.mktemp("hybrid"), "qwen3_5_text", linear_key_head_dim=128, linear_value_head_dim=128
    )


def count_rows(worker, monkeypatch):
    model, rows = worker._runner._model, []
    extend = model.extend
    monkeypatch.setattr(
        model, "extend", lambda spans: (rows.extend(len(s.tokens) for s in spans), extend(spans))
    )
    return rows


def test_a_warm_prefix_costs_only_the_own_tokens(hybrid, monkeypatch):
    worker = make_worker(hybrid)
    rows = count_rows(worker, monkeypatch)
    for first in range(0, 40, 4):
        rows.clear()
        replies = run(worker, [request(PROMPT + [first + client] * 24, 1) for client in range(4)])
        assert [reply.end.cached for reply in replies] == [200 if first else 0, 200, 200, 200]
        assert sum(rows) == 4 * 24 + (0 if first else 200)


def test_prompt_logprobs_of_cached_positions_need_no_replay(hybrid, monkeypatch):
    worker = make_worker(hybrid)
    ask(worker, PROMPT, 1)
    rows = count_rows(worker, monkeypatch)
    assert len(ask(worker, PROMPT[:77], 1, prompt_logprobs=2).prompt_scores) == 76
    assert not rows


def test_beams_go_on_from_their_parents_and_leave_only_the_prompts_snapshot(hybrid, monkeypatch):
    worker = make_worker(hybrid)
    rows = count_rows(worker, monkeypatch)
    ask(worker, PROMPT, 20, beams=4)
    assert sum(rows) == 200 + 19 * 4
    shelf = worker._memory.states.shelf
    assert len(shelf.free) == shelf.total - 1


def test_more_beams_than_states_do_not_replay_their_prompt(hybrid, monkeypatch):
    worker = make_worker(hybrid, kv_tokens=1024)
    assert worker._runner.capacity.states < 16
    rows = count_rows(worker, monkeypatch)
    ask(worker, PROMPT, 5, beams=16)
    assert sum(rows) <= 200 + 16 * (1 + 2 + 3 + 4)


def test_a_flush_gives_back_the_memory_of_snapshots(hybrid):
    worker = make_worker(hybrid)
    ask(worker, PROMPT, 5)
    states = worker._runner._cache.units["states"]
    assert states.any()
    worker.flush()
    assert not states.any()
    assert ask(worker, PROMPT, 5).end.cached == 0
