"""Which outputs Lark, EBNF and composed grammars allow."""

import json

import pytest
from tokenizers import AddedToken, Tokenizer

from logitline_worker.sampling.grammars.channel import Question
from logitline_worker.sampling.grammars.compiler import Compiler
from logitline_worker.sampling.grammars.walk import Walk
from tests.support.tiny_model import END_ID, VOCABULARY, write_tiny_model
from tests.support.worker import ask, make_worker

OPEN, CLOSE, OTHER, CONTROL, UNUSED = range(VOCABULARY, VOCABULARY + 5)
SIZE = 310
THINKING = f"start: (<[{OPEN}]> <[^{CLOSE}]>* <[{CLOSE}]> /\\s{{0,4}}/)? @answer"
STRING = '{"type": "string"}'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("added"), vocab_size=SIZE)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(text, special=False) for text in ("<think>", "</think>", "<other>")])
    tokenizer.add_special_tokens(["<|control|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def compiler(folder):
    return Compiler((folder / "tokenizer.json").read_text(), SIZE, [END_ID])


@pytest.fixture(scope="module")
def encode(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids


def composed(kind, source, main=THINKING):
    return "composed", json.dumps({"main": ["lark", main], "answer": [kind, source]})


def walk_of(compiler, grammar):
    judge, stand_ins = compiler.compile(*grammar)
    return Walk(judge, compiler.compile(*grammar).matcher, stand_ins, SIZE, [END_ID], 0)


def ids_of(allowed):
    return {token for token in range(8 * len(allowed.bits)) if allowed.bits[token // 8] >> token % 8 & 1}


def after(compiler, grammar, output):
    """What is allowed then, or None if the output is not."""
    walk = walk_of(compiler, grammar)
    answer = walk.answer(Question([], [], True))
    for token in output:
        if token not in ids_of(answer.allowed[0]):
            return None
        answer = walk.answer(Question([token], [], True))
    assert not answer.failure
    return answer.allowed[0]


def accepts(compiler, grammar, output):
    allowed = after(compiler, grammar, output)
    return allowed is not None and allowed.can_end


@pytest.mark.parametrize(
    ("kind", "source", "good", "bad"),
    [
        ("json_schema", STRING, ['"a"'], ['"a', '"a" ', "1"]),
        (
            "json_schema",
            '{"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": true}',
            ["[2,1]"],
            ["[1,1]"],
        ),
        ("regex", "[a-c]*", ["", "cab"], ["d"]),
        ("choice", '["yes", "<[5]>"]', ["yes", "<[5]>"], ["ye"]),
        ("lark", 'start: "<x>" /<y>/ <|control|> </think> // <z>', ["<x><y><|control|></think>"], ["<x><y>"]),
        ("lark", 'start: word "."\nword[stop=""]: /[a-z]+/', [], ["ab"]),
        ("ebnf", 'root ::= "(" root ")" root | ', ["", "(())()"], ["(", ")"]),
        ("ebnf", 'root ::= word "xy"\nword ::= [a-z]+', ["axyxy"], ["xy", "axyz"]),
        (
            "ebnf",
            'root ::= start # "a\n  | Start{2, 3}\nstart ::= "a" (| "b")\nStart ::= "c"',
            ["a", "ab", "ccc"],
            ["c", "cccc"],
        ),
        ("ebnf", r'root ::= "\u00e9\x41\"\t#" . "\U0001F642"', ['éA"\t#\n🙂'], ['éA"\t#🙂']),
        ("ebnf", r"root ::= [\]a\-c&&/[+-]+ [^\n0-9]", ["]a-c&/[+é"], ["bx", "a5", "a\n"]),
    ],
)
def test_a_grammar_means_the_same_alone_and_as_a_part(compiler, encode, kind, source, good, bad):
    thought = "<think>a <|control|><think>🙂</think>\n"
    for text in good + bad:
        assert accepts(compiler, (kind, source), encode(text)) == (text in good), text
        for start in ("", thought):
            assert accepts(compiler, composed(kind, source), encode(start + text)) == (text in good), text


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        (f"<[^{CLOSE},7-9]>", set(range(UNUSED)) - {CLOSE, 7, 8, 9}),
        (f"<[^{CONTROL},{END_ID}]>", set(range(UNUSED)) - {CONTROL, END_ID}),
        ("<[*]>", set(range(UNUSED))),
        (f"<[5,{OPEN},{CONTROL}-{SIZE - 1}]>", {5, OPEN, CONTROL}),
    ],
)
def test_a_reference_allows_only_tokens_that_exist_and_never_the_end(compiler, reference, expected):
    grammar = "lark", f'start: {reference} "a"'
    allowed = after(compiler, grammar, [])
    assert ids_of(allowed) == expected and not allowed.can_end
    assert len({after(compiler, grammar, [token]).bits for token in expected}) == 1


def test_an_added_token_that_is_named_is_not_text(compiler, encode):
    inside = ids_of(after(compiler, composed("json_schema", STRING), encode('"a')))
    assert OTHER in inside and not inside & {OPEN, CLOSE, CONTROL}
    assert {OPEN, CLOSE, OTHER} < ids_of(after(compiler, ("json_schema", STRING), encode('"a')))


def test_drafts_get_the_masks_of_the_output(compiler, encode, monkeypatch):
    monkeypatch.setattr("logitline_worker.sampling.grammars.walk._DRAFT_SECONDS", 60)
    grammar, output = composed("json_schema", STRING), encode('<think>a<think></think>"b"')
    for count in range(len(output)):
        answer = walk_of(compiler, grammar).answer(Question(output[:count], output[count : count + 1], True))
        expected = [after(compiler, grammar, output[:end]) for end in (count, count + 1)]
        assert answer.allowed == expected


def test_long_free_text_meets_no_limit(compiler, encode):
    walk = walk_of(compiler, composed("json_schema", STRING))
    output = [OPEN, *(place % OPEN for place in range(30_000)), *encode('</think>"a"')]
    position = 0
    while position < len(output):
        answer = walk.answer(Question(output[position : position + 2048], [], True))
        assert not answer.failure
        position = answer.position
    assert answer.allowed[0].can_end


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        (
            composed("json_schema", '{"type": "array", "uniqueItems": true}'),
            "^answer: .*use a list for a set",
        ),
        (composed("regex", "a" * 20_000), "^answer: .*too large"),
        (composed("lark", "start: @main"), "^answer: unknown grammar"),
        (composed("composed", "{}"), "^answer: .*cannot itself"),
        (composed("regex", "a", "start: @other"), "^main: unknown grammar @other"),
        (("composed", '{"main": ["regex", "a"]}'), "first entry"),
        (("composed", "{}"), "first entry"),
        (("composed", '{"main": ["peg", "a"]}'), "peg"),
        (("lark", f"start: /{'a' * 20_000}/"), "too large"),
        (("lark", f"start: <[{SIZE}]>"), f"0 to {SIZE - 1}"),
        (("lark", f"start: <[{UNUSED}]>"), "no token"),
        (("lark", "start: <absent>"), "neither an added token"),
        (("ebnf", 'start: "a"'), "not GBNF"),
        (("ebnf", 'a ::= "a"'), "`root`"),
        (("ebnf", 'root ::= "a"\n  absent'), "line 2, at 'absent'"),
        (("ebnf", 'root ::= "a"\nroot ::= "b"'), "twice"),
        (("ebnf", 'root ::= ("a"'), "not closed"),
        (("ebnf", 'root ::= "a" | *'), "nothing comes before"),
        (("ebnf", r'root ::= "\q"'), "no escape"),
        (("ebnf", r'root ::= "\UFFFFFFFF"'), "no character"),
        (("ebnf", "root ::= []"), "empty"),
    ],
)
def test_a_fault_is_named(compiler, grammar, words):
    with pytest.raises(ValueError, match=words):
        compiler.compile(*grammar)


def test_a_part_may_be_longer_than_a_string_may(compiler, encode):
    choices = json.dumps([f"label {number}" for number in range(2000)])
    assert accepts(compiler, composed("choice", choices), encode("label 1999"))


def test_a_stop_id_in_free_text_waits_for_the_grammars_end(folder, encode):
    worker = make_worker(folder)
    assert {"lark", "banned"} < worker.ready.features
    kind, source = composed("regex", "#", f"start: <[{OPEN}]> <[^{CLOSE}]>{{3}} <[{CLOSE}]> @answer")
    rules = {"stop_ids": (END_ID, CONTROL), "bias": ((CONTROL, 100), (OPEN, 50))}
    reply = ask(worker, [1], 20, grammar_kind=kind, grammar=source, **rules)
    assert (reply.tokens, reply.reason) == ([*[OPEN] * 4, CLOSE, *encode("#"), CONTROL], "stop")
