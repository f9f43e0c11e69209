import pytest
from msgspec.structs import replace

from logitline_protocol.capabilities import MAX_TEXT, unmet
from logitline_protocol.codec import decode_command, decode_reply, encode
from logitline_protocol.lines import Begin, Params
from logitline_protocol.params import RULES
from logitline_protocol.transport.framing import MAX_MESSAGE
from logitline_protocol.validation import refusal
from tests.release import strict_engine

READY = decode_reply(
    "READY 1 slots=4 ctx=4 vocab=10 logprobs=all max_top=3 features=exact,prompt,ids,beams,grammar,banned "
    "processors=budget fingerprint=abc"
)
BARE = {"features": frozenset()}


def begin(rest):
    return decode_command(f"BGEN 1 {rest}")


@pytest.mark.parametrize(
    ("declared", "rest", "key", "words"),
    [
        ({}, "1 1,1,1,1,1", "prompt", "maximum context length is 4 tokens, but the prompt has 5"),
        ({}, "3 1,1,1", "max_new", "at most 2"),
        ({}, "1 10", "prompt", "0 to 9"),
        ({}, "1 allowed=10 1", "allowed", "0 to 9"),
        ({}, "1 stop_ids=10 1", "stop_ids", "0 to 9"),
        ({}, "1 ids=10 1", "ids", "0 to 9"),
        ({}, "1 bias=10:1 1", "bias", "0 to 9"),
        ({}, "1 banned=1,2:10:3 1", "banned", "0 to 9"),
        ({}, "1 logprobs=4 1", "logprobs", "at most 3"),
        ({}, "1 prompt_logprobs=4 1", "prompt_logprobs", "at most 3"),
        ({}, "1 processor=other 1", "processor", "registered: budget"),
        ({"logprobs": "first"}, "2 logprobs=0 1", "logprobs", "logprobs=first with slots=4"),
        ({"logprobs": "none"}, "1 logprobs=0 1", "logprobs", "logprobs=none"),
        ({"logprobs": "none"}, "0 prompt_logprobs=0 1", "prompt_logprobs", "logprobs=none"),
        (BARE, "0 prompt_logprobs=0 1", "prompt_logprobs", "'prompt'"),
        (BARE, "1 logprobs=0 ids=1 1", "ids", "'ids'"),
        (BARE, "1 beams=2 1", "beams", "'beams'"),
        (BARE, "1 grammar_kind=regex grammar=a 1", "grammar", "'grammar'"),
        *(({}, f"1 grammar_kind={kind} 1", "grammar", "'lark'") for kind in ("lark", "ebnf", "composed")),
        (BARE, "1 banned=1:2 1", "banned", "'banned'"),
        (BARE, "2 resume=1 1,2", "resume", "'exact'"),
    ],
)
def test_what_an_engine_cannot_serve_is_named(declared, rest, key, words):
    ready = replace(READY, **declared)
    lack = unmet(ready, begin(rest))
    assert lack.key == key
    assert words in lack.text
    assert refusal(ready, begin(rest)).code == "invalid"


@pytest.mark.parametrize(
    ("declared", "rest"),
    [
        ({}, "0 prompt_logprobs=3 1,1,1,9"),
        ({}, "1 prompt_logprobs=0 prompt_start=4 1,1,1,1"),
        ({}, "4 resume=4 1,1,1,1,1"),
        ({}, "1 temperature=0 top_p=1 min_p=1 seed=18446744073709551615 fingerprint=abc 1"),
        ({}, "1 processor=budget processor_params=%7B%7D 1"),
        ({"logprobs": "first"}, "1 logprobs=3 1"),
        ({"logprobs": "none", "slots": 0, **BARE}, "4 1"),
    ],
)
def test_a_request_at_the_edge_is_served(declared, rest):
    assert refusal(replace(READY, **declared), begin(rest)) is None


@pytest.mark.parametrize(
    "keys",
    [
        *(f"{key}={value}" for key in ("temperature", "top_p", "min_p") for value in ("nan", "inf", "-1")),
        *(f"{kind}_penalty=nan" for kind in ("repetition", "frequency", "presence", "length")),
        *(f"{key}=-1" for key in ("choice", "top_k", "min_tokens", "logprobs", "prompt_logprobs", "beams")),
        "seed=18446744073709551616",
        "top_k=2147483648",
        "top_p=0",
        "repetition_penalty=0",
        "bias=1:1e39",
        "bias=1:1,1:2",
        "banned=1,,2",
        "beams=2 banned=1",
        "resume=-1",
        "resume=2",
        "prompt_start=0",
        "prompt_start=3",
        "beams=2 resume=1",
        *(f"beams=2 {key}" for key in ("top_k=2", "frequency_penalty=1", "allowed=1", "mode=scaled")),
        "beam_stops=a",
        "beam_specials=spell",
        "grammar=a",
        "salt=%ED%A0%80",
        "processor_params=%5B%5D",
        "processor_params=%7B%22a%22:" + "%5B" * 5000,
    ],
    ids=lambda keys: keys[:30],
)
def test_a_value_out_of_range_is_invalid_and_named(keys):
    error = refusal(READY, begin(f"2 {keys} 1,2"))
    assert error.code == "invalid"
    assert keys.partition("=")[0] in error.text


def test_a_key_that_the_first_release_lacks_needs_a_feature_that_it_lacks():
    old = decode_reply(strict_engine.READY)
    newer = set(Params.__struct_fields__) - set(strict_engine.KEYS)
    assert newer
    for key in newer:
        assert key in RULES and RULES[key].feature not in {None, *old.features}, key
        assert unmet(old, Begin(1, 1, [1], Params(**{key: 1}))).key == key


def test_an_empty_prompt_is_invalid():
    assert "empty" in refusal(READY, Begin(1, 1, [])).text


def test_another_fingerprint_may_be_tried_elsewhere():
    assert refusal(READY, begin("1 fingerprint=xyz 1")).code == "version"


def test_texts_cannot_make_a_line_that_would_end_the_connection():
    assert unmet(READY, Begin(1, 1, [1], Params(salt="x" * (MAX_TEXT + 1)))).key == "salt"
    widest = len(encode(Begin(1, 1, [1], Params(salt="\U0001f600" * MAX_TEXT))))
    assert 4 * widest < MAX_MESSAGE / 2
