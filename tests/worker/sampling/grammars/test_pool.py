"""The bounds on grammars, and that none holds up another request."""

import json
import os
import signal
from types import SimpleNamespace

import psutil
import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer

from logitline_protocol.lines import Done, Error, Params, Token
from logitline_worker.sampling.grammars import compilations, limits, pool
from logitline_worker.sampling.grammars.channel import Answer, Channel
from logitline_worker.sampling.grammars.tasks import Compilation, Lane
from logitline_worker.sampling.vocabulary import bits_of
from logitline_worker.scheduling.scheduler import Plan
from tests.support.tiny_model import END_ID
from tests.support.worker import alone, make_worker, request, run

LETTERS = request([1], 30, grammar_kind="regex", grammar="[a-z]+", stop_ids=(END_ID,), min_tokens=30)


def chain_of_references(length):
    definitions = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(length)}
    return json.dumps({"$ref": "#/$defs/0", "$defs": definitions | {str(length): {"const": 7}}})


def descendants(pid):
    return [child.pid for child in psutil.Process(pid).children(recursive=True)]


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        ("json_schema", chain_of_references(12_000)),
        ("regex", "a?" * 100_000),
        ("json_schema", json.dumps({"pattern": "a?" * 100_000})),
    ],
    ids=["overflows the stack", "a long regex", "a long pattern"],
)
def test_a_grammar_that_is_too_large_fails_alone(worker, kind, source):
    failed, neighbour = run(worker, [request([1], 4, grammar_kind=kind, grammar=source), LETTERS])
    assert (failed.reason, "too large" in failed.end.text) == ("grammar", True)
    assert neighbour.reason == "length"


def test_a_slow_compile_is_ended_and_holds_up_no_step_and_no_other_grammar(worker, monkeypatch):
    monkeypatch.setattr(limits, "COMPILE_SECONDS", 1.0)
    worker.begin(request([1], 4, grammar_kind="regex", grammar=".?" * 8000))
    worker.begin(replace(request([4, 5, 6], 5), slot=1))
    waits, collect = [], pool.GrammarPool._collect
    monkeypatch.setattr(
        pool.GrammarPool, "_collect", lambda *given: waits.append(given[1]) or collect(*given)
    )
    lines = [line for _ in range(5) for line in worker.step()]
    assert (type(lines[-1]), set(waits)) == (Done, {0})
    worker.begin(replace(LETTERS, slot=2))
    while worker.busy:
        lines += worker.step()
    assert [line.slot for line in lines if isinstance(line, Done | Error)] == [1, 2, 0]
    assert "too large" in lines[-1].text


def test_the_choices_of_a_request_are_compiled_once(worker, monkeypatch):
    asked, ask = [], Compilation.ask
    monkeypatch.setattr(Compilation, "ask", lambda task: asked.append(task) or ask(task))
    choices = [replace(LETTERS, max_new=3, params=replace(LETTERS.params, choice=n)) for n in range(8)]
    assert {reply.reason for reply in run(worker, choices)} == {"length"}
    assert len(asked) == 1


def with_grammar(source, max_new=3):
    return replace(LETTERS, max_new=max_new, params=replace(LETTERS.params, grammar=source))


@pytest.fixture
def compiles(monkeypatch):
    """The source of each try. One with # takes 600 MB, and one with ! dies while `deaths` are left."""
    seen, ask, read = SimpleNamespace(sources=[], deaths=0), Compilation.ask, Compilation.read

    def reading(task):
        if "!" in task.key[1] and seen.deaths:
            seen.deaths -= 1
            raise EOFError
        read(task)
        task.grown = 600 << 20 if "#" in task.key[1] else task.grown

    monkeypatch.setattr(Compilation, "ask", lambda task: seen.sources.append(task.key[1]) or ask(task))
    monkeypatch.setattr(Compilation, "read", reading)
    return seen


def test_the_slow_try_of_a_compile_survives_one_death(worker, compiles):
    compiles.deaths = 2  # the first is the end of the quick try
    assert alone(worker, with_grammar("!+")).reason == "length"


def test_a_backstop_fails_the_waiting_choices_and_no_later_request(worker, compiles):
    compiles.deaths = 3
    assert {reply.reason for reply in run(worker, [with_grammar("!+")] * 8)} == {"grammar"}
    assert len(compiles.sources) == 3
    assert alone(worker, with_grammar("!+")).reason == "length"


def test_a_grammar_that_is_wrong_is_compiled_once(worker, compiles):
    assert [alone(worker, with_grammar("(")).reason for _ in range(2)] == ["grammar"] * 2
    assert compiles.sources == ["("]


@pytest.mark.parametrize(("place", "cheap"), [(0, "[a-z]+"), (6, "a+"), (12, "[a-z]+")])
def test_many_slow_grammars_do_not_stand_before_a_cheap_one(worker, compiles, place, cheap):
    compiles.deaths = 12
    sources = [f"!+{letter}" for letter in "abcdefghijkl"]
    sources.insert(place, cheap)
    run(worker, list(map(with_grammar, sources)))
    assert cheap in list(dict.fromkeys(compiles.sources))[:3]


def test_large_grammars_wait_for_room_and_a_cheap_one_does_not(tiny, compiles, monkeypatch):
    worker = make_worker(tiny, slots=3)
    requests = [*(with_grammar(f"[#a-{last}]+", 30) for last in "bcdefg"), LETTERS]
    expected = [alone(worker, begin) for begin in requests]
    worker._pool._widths[Lane.SLOW_COMPILE] = 1
    held, step, schedule = [], worker.step, worker._scheduler.schedule

    def stepping():
        held.append([each.key[1] for each in worker._pool._compilations if each.compiled])
        return step()

    def scheduling():
        """No sequence may end, and so make room, before all that have room are compiled."""
        return (
            schedule() if any(len(each) >= 3 and LETTERS.params.grammar in each for each in held) else Plan()
        )

    monkeypatch.setattr(worker, "step", stepping)
    monkeypatch.setattr(worker._scheduler, "schedule", scheduling)
    assert run(worker, requests) == expected
    # Two fill the room, and the one slow compile that was under way by then may go beyond it.
    assert max(sum("#" in source for source in sources) for sources in held) in (2, 3)
    assert any(len(sources) > 1 and LETTERS.params.grammar in sources for sources in held)


def test_room_is_neither_held_by_newcomers_nor_lost_with_a_process():
    known = compilations.Compilations(None)
    first, second, third = (known.take("regex", source) for source in "abc")
    for each in (first, second, third):
        each.compiled, each.grown = True, 600 << 20
        known.tried(each)
    assert (third.compiled, known.next_of([third], third.lane)) == (False, None)
    assert known.take("regex", "a") is not first
    second.close()
    assert known.next_of([third, second], third.lane) is second
    known.give_back(first)
    assert (first.compiled, known.next_of([third], third.lane)) == (False, third)


def test_sequences_take_turns_when_their_grammars_hold_too_much_memory(worker, monkeypatch):
    heavy = replace(LETTERS.params, grammar="(([a-z]{1,8} ?){1,30},?){1,30}")
    requests = [replace(LETTERS, params=replace(heavy, choice=n)) for n in range(3)]
    expected = run(worker, requests)
    monkeypatch.setattr(pool, "_LARGE_BYTES", 0)
    monkeypatch.setattr(pool, "_LARGE_BYTES_IN_ALL", 0)
    steps = worker.status().steps
    assert run(worker, requests) == expected
    assert worker.status().steps - steps > 45


def test_a_reply_outlives_the_processes_of_its_grammar(worker):
    before = set(descendants(os.getpid()))
    expected = alone(worker, LETTERS).tokens
    worker.begin(LETTERS)
    lines = []
    while len(lines) < 5:
        lines += worker.step()
    ours = [pid for pid in descendants(os.getpid()) if pid not in before]
    assert len(ours) >= 3
    for pid in ours:
        os.kill(pid, signal.SIGKILL)
    while worker.busy:
        lines += worker.step()
    assert [line.id for line in lines if isinstance(line, Token)] == expected


@pytest.mark.parametrize("step", [0, 1])
def test_a_slot_is_cancelled_while_it_awaits_its_grammar(worker, step):
    assert run(worker, [LETTERS], cancels={0: step})[0].reason == "cancel"
    assert alone(worker, LETTERS).reason == "length"


def test_drafted_tokens_beyond_the_place_where_the_grammar_fails_are_never_sent(worker, monkeypatch):
    receive = Channel.receive

    def failing(channel, shape):
        answer = receive(channel, shape)
        if shape is Answer and answer.position >= place:
            return replace(answer, position=place, failure="out of fuel")
        return answer

    monkeypatch.setattr(Channel, "receive", failing)
    # The last places are near enough to the end for a draft to reach that too.
    for place in range(20, 30):
        reply = alone(
            worker, request([1], 30, grammar_kind="regex", grammar="#+", stop_ids=(END_ID,), min_tokens=30)
        )
        assert (len(reply.tokens), reply.reason) == (place, "grammar")


def test_grammars_work_on_a_system_without_files_in_memory(tiny, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    saved = (tiny / "tokenizer.json").read_text()
    tokenizer = Tokenizer.from_str(saved)
    size = tokenizer.get_vocab_size()
    grammars = pool.GrammarPool(saved, size, [END_ID])
    grammar = grammars.open(Params(grammar_kind="regex", grammar="a"))
    grammar.want([], [])
    while not grammar.ready:
        grammars.advance(1, idle=True)
    [mask] = grammar.masks()
    assert mask.tolist() == bits_of([tokenizer.token_to_id("a")], size).tolist()
