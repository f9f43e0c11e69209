"""Which ids a grammar allows: stop ids, end ids, added tokens and sizes that differ."""

import json
import shutil

import pytest
from tokenizers import AddedToken, Tokenizer

from tests.support.tiny_model import END_ID, VOCABULARY, write_tiny_model
from tests.support.worker import ask, make_worker

THINK, CONTROL, UNUSED = VOCABULARY, VOCABULARY + 1, VOCABULARY + 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("added"), vocab_size=320)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken("<think>", special=False)])
    tokenizer.add_special_tokens(["[CONTROL]"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def worker(folder):
    return make_worker(folder)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def under(worker, regex, max_new=20, **params):
    return ask(worker, [1], max_new, grammar_kind="regex", grammar=regex, **params)


def allowed_first(worker, regex, **params):
    return set(under(worker, regex, 1, logprobs=400, mode="processed", **params).scores[0].top_ids)


def test_a_stop_id_is_masked_until_the_grammar_can_end_and_allowed_then(worker, tokenizer):
    dot = tokenizer.token_to_id(".")
    reply = under(worker, "a[.b]c", stop_ids=(END_ID, dot), bias=((dot, 100),))
    assert (tokenizer.decode(reply.tokens), reply.reason) == ("abc.", "stop")


def test_only_the_requests_stop_ids_end_a_grammar(worker, tokenizer):
    hash_sign = tokenizer.token_to_id("#")
    assert allowed_first(worker, "#*", stop_ids=(CONTROL, UNUSED)) == {hash_sign, CONTROL, UNUSED}
    assert allowed_first(worker, "#*", stop_ids=(CONTROL,), min_tokens=1) == {hash_sign}
    assert allowed_first(worker, "#*", stop_ids=(CONTROL,), allowed=(CONTROL, 9)) == {CONTROL}


def test_without_stop_ids_the_checkpoints_end_id_is_allowed_at_the_end(worker, tokenizer):
    reply = under(worker, "#")
    assert (reply.tokens, reply.reason) == ([tokenizer.token_to_id("#"), END_ID], "grammar")


def test_a_grammar_that_needs_a_stop_id_says_so(worker, tokenizer):
    reply = under(worker, "X#Y", stop_ids=(tokenizer.token_to_id("#"),))
    assert (tokenizer.decode(reply.tokens), reply.reason) == ("X", "grammar")
    assert "stop id" in reply.end.text


def test_an_added_token_is_text_unless_it_is_special(worker):
    assert THINK in allowed_first(worker, "<think>", stop_ids=(END_ID,))
    anything = allowed_first(worker, "(?s:.+)", stop_ids=(END_ID,))
    assert THINK in anything and not anything & {END_ID, 1, *range(CONTROL, 320)}


def test_a_control_tokens_name_is_spelled_in_ordinary_tokens(worker, tokenizer):
    reply = under(worker, r"\[CONTROL\]<\|end\|>", stop_ids=(END_ID,), bias=((CONTROL, 100), (END_ID, 100)))
    assert tokenizer.decode(reply.tokens, skip_special_tokens=True) == "[CONTROL]<|end|>"


@pytest.mark.parametrize("size", [288, 290])
def test_a_tokenizer_may_have_more_tokens_than_the_model(tmp_path, size):
    worker = make_worker(write_tiny_model(tmp_path, vocab_size=size))
    assert max(allowed_first(worker, "(?s:.*)", stop_ids=(END_ID,))) == size - 1


def test_a_first_grammar_needs_no_file_and_follows_an_update(tmp_path, tokenizer):
    worker = make_worker(first := write_tiny_model(tmp_path / "first"))
    worker.load(str(write_tiny_model(tmp_path / "second", eos_token_id=1)), "v2")
    shutil.rmtree(first)
    assert worker.ready.end_ids == (END_ID, 1)
    assert allowed_first(worker, "#*") == {tokenizer.token_to_id("#"), END_ID, 1}


def test_thousands_of_choices_are_served(worker, tokenizer):
    choices = [f"label {n}" for n in range(2000)]
    reply = ask(worker, [1], 20, grammar_kind="choice", grammar=json.dumps(choices), stop_ids=(END_ID,))
    assert tokenizer.decode(reply.tokens) in choices


def test_text_without_an_alternative_is_not_spelled_out_in_advance(worker, tokenizer):
    assert tokenizer.decode(under(worker, "[XY]#{2000000000}", 4).tokens)[1:] == "###"
