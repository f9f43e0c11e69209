import json
import threading

import pytest
from tokenizers import Tokenizer

from logitline_protocol.lines import Begin, Done, Params, Token
from logitline_worker.sampling.compiler import GrammarCompiler
from logitline_worker.sampling.grammar import Vocabulary
from logitline_worker.sampling.sampler import Sampler
from tests.support.tiny_model import END_ID, VOCABULARY
from tests.support.worker import alone, ask, request, run


def chain_of_references(length):
    definitions = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(length)}
    return json.dumps({"$ref": "#/$defs/0", "$defs": definitions | {str(length): {"const": 7}}})


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer.from_file(str(tiny / "tokenizer.json"))


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        ("json_schema", chain_of_references(12_000)),
        ("regex", "a?" * 100_000),
        ("json_schema", json.dumps({"pattern": "a?" * 100_000})),
    ],
    ids=["overflows the stack", "a slow regex", "a slow pattern"],
)
def test_a_grammar_that_the_compiler_cannot_survive_fails_alone(worker, kind, source):
    worker.begin(request([1], 4, grammar_kind=kind, grammar=source))
    worker.begin(Begin(1, 2, [4, 5, 6]))
    lines = []
    while worker.busy:
        lines += worker.step()
    [failure] = [line for line in lines if line.slot == 0]
    assert (failure.code, "too large" in failure.text) == ("grammar", True)
    assert [type(line) for line in lines if line.slot == 1] == [Token, Token, Done]


def test_other_requests_run_while_a_grammar_compiles(worker, monkeypatch):
    released, compile_now = threading.Event(), GrammarCompiler._compile
    monkeypatch.setattr(GrammarCompiler, "_compile", lambda *given: released.wait(60) and compile_now(*given))
    worker.begin(request([1], 1, grammar_kind="regex", grammar="a+"))
    worker.begin(Begin(1, 1, [4, 5, 6]))
    assert [line.slot for line in worker.step()] == [1, 1]
    released.set()
    while not (lines := worker.step()):
        assert worker.busy
    assert [type(line) for line in lines] == [Token, Done]


def test_thousands_of_choices_are_served(worker, tokenizer):
    choices = [f"label {n}" for n in range(2000)]
    reply = ask(worker, [1], 20, grammar_kind="choice", grammar=json.dumps(choices), stop_ids=(END_ID,))
    assert tokenizer.decode(reply.tokens) in choices


def test_text_without_an_alternative_is_not_spelled_out_in_advance(worker, tokenizer):
    reply = ask(worker, [1], 4, grammar_kind="regex", grammar="[XY]#{2000000000}")
    assert tokenizer.decode(reply.tokens)[1:] == "###"


def test_a_slot_is_cancelled_while_it_awaits_its_grammar(worker):
    begin = request([1], 4, grammar_kind="regex", grammar="[a-z]+")
    assert run(worker, [begin], cancels={0: 0})[0].reason == "cancel"
    assert alone(worker, begin).reason == "length"


def test_a_draft_that_leads_the_grammar_into_an_error_is_only_cut_short(tiny, tokenizer):
    # Inside the object, more properties may come next than the parser allows itself to look at.
    wide = {"type": "object", "properties": {f"p{n}": {"type": "null"} for n in range(1100)}}
    schema = json.dumps({"type": "array", "items": {"anyOf": [{"type": "null"}, wide]}})
    compiler = GrammarCompiler(Vocabulary(tiny / "tokenizer.json", VOCABULARY, [END_ID]))
    sampler = Sampler(Params(), [1], VOCABULARY, compiler.grammar("json_schema", schema, timeout=60))
    ids = [1, *tokenizer.encode("[").ids]
    draft = tokenizer.encode('null,{"p1":null').ids
    assert 1 < len(sampler.picks(ids, draft)) <= len(draft)
    assert len(sampler.picks([*ids, draft[0]], [])) == 1
