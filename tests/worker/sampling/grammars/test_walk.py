"""A grammar's masks, and whether and where it fails, depend on the request alone."""

import json
import random

import pytest
from msgspec.structs import replace

from tests.support.tiny_model import END_ID
from tests.support.worker import make_worker, request, run

# More properties may come next than the parser allows itself to look at.
WIDE = {"type": "object", "properties": {f"p{n}": {"type": "null"} for n in range(1100)}}
PATTERN = {"type": "string", "pattern": "^(((.{1,99}){1,99}){1,99}){1,99}$"}
FREE_TEXT = "start: <[1]> <[60]>{3} <[^1]>{2} <[1]> @answer"
# The repeats at the start make the drafter guess, up to and beyond the place where a grammar fails.
CASES = {
    "words": ("regex", "([a-z]{1,8} ?){1,300}", False),
    "nested repeats": ("regex", "(((.{1,99}){1,99}){1,99}){1,99}", True),
    "drafts into nested repeats": ("regex", "#{8}((((.{1,99}){1,99}){1,99}){1,99}){1,99}", True),
    "a heavy pattern": ("json_schema", json.dumps(PATTERN), True),
    "a wide object": (
        "json_schema",
        json.dumps({"type": "array", "prefixItems": [{"const": "########"}, WIDE], "minItems": 2}),
        True,
    ),
    "a wide object that only drafts reach": (
        "json_schema",
        json.dumps({"type": "array", "items": {"anyOf": [{"type": "null"}, WIDE]}, "minItems": 30}),
        False,
    ),
    "lark": ("lark", 'start: "####" (<[^60-70]> | <[60]> WORD ".")+\nWORD: /[a-z]{1,3}/', False),
    "ebnf": ("ebnf", 'root ::= "####" item+\nitem ::= "(" item* ")" | [a-z] "#"', False),
    "free text, then a schema": (
        "composed",
        json.dumps(
            {"main": ["lark", FREE_TEXT], "answer": ["json_schema", '{"type": "string", "minLength": 99}']}
        ),
        False,
    ),
    "free text, then a heavy pattern": (
        "composed",
        json.dumps({"main": ["lark", FREE_TEXT], "answer": ["json_schema", json.dumps(PATTERN)]}),
        True,
    ),
}


@pytest.fixture(scope="module")
def workers(tiny):
    return make_worker(tiny, speculation=False), make_worker(tiny, slots=3)


def outcome(reply, start=0, stop=None):
    failure = reply.end.text if reply.reason == "grammar" and stop is None else None
    return reply.tokens[start:stop], reply.scores[start:stop], failure


@pytest.mark.parametrize("case", CASES)
def test_a_reply_is_the_same_after_any_resume_with_any_drafts_and_neighbours(workers, case):
    kind, source, fails = CASES[case]
    plain, drafting = workers
    rng = random.Random(case)
    length = 60 if fails else 12
    rules = {"stop_ids": (END_ID,), "min_tokens": length, "logprobs": 1, "mode": "processed"}
    prompt = [1, 60]
    if "only drafts" in case:
        # The prompt has an object after each null, and the bias keeps the reply from opening one.
        prompt += [79, 86, 77, 77, 13, 92, 3, 81, 18, 3, 27] * 2
        rules["bias"] = ((92, -100.0), (13, 8.0))
    begin = request(prompt, length, seed=rng.randrange(99), grammar_kind=kind, grammar=source, **rules)
    [whole] = run(plain, [begin])
    assert whole.reason == ("grammar" if fails else "length") and len(whole.tokens) > 4

    for worker in workers:
        others = [replace(begin, params=replace(begin.params, choice=choice)) for choice in (1, 2)]
        *_, again = run(worker, [*others, begin], arrivals=[0, 0, rng.randrange(8)])
        assert outcome(again) == outcome(whole)

    for count in range(1, min(len(whole.tokens) + 1, length)):
        stop = min(count + 4, length)
        ids, params = prompt + whole.tokens[:count], replace(begin.params, resume=count)
        [rest] = run(rng.choice([plain, drafting]), [replace(begin, max_new=stop, ids=ids, params=params)])
        assert outcome(rest) == outcome(whole, count, stop if stop <= len(whole.tokens) else None)
