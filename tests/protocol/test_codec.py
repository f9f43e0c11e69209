import math
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logitline_protocol.codec import BeginError, ProtocolError, decode_command, decode_reply, encode
from logitline_protocol.lines import (
    Attach,
    Beam,
    Begin,
    Bye,
    Detach,
    Done,
    Error,
    Fail,
    Flush,
    Hello,
    Live,
    Load,
    Logprob,
    Ok,
    Params,
    Ping,
    Pong,
    PromptLogprob,
    Ready,
    Scores,
    Stage,
    Status,
    Stop,
    Token,
)
from logitline_protocol.validation import refusal

quick = settings(derandomize=True, deadline=None, database=None, max_examples=150)

READY = Ready(
    slots=16,
    ctx=8192,
    vocab=49152,
    logprobs="all",
    max_top=1024,
    features=frozenset({"exact", "prompt", "ids", "beams"}),
    fingerprint="9f2c41d0",
)
COMMANDS = {
    "HELLO 1": Hello(1),
    "BGEN 7 2 seed=11 temperature=0.7 logprobs=2 504,3575,282": Begin(
        7, 2, [504, 3575, 282], Params(seed=11, temperature=0.7, logprobs=2)
    ),
    "BGEN 8 0 bias=3:-1.5,4:2.0 beam_stops=a%2Cb,%0A salt=x%20y%3Dz 1": Begin(
        8, 0, [1], Params(bias=((3, -1.5), (4, 2.0)), beam_stops=("a,b", "\n"), salt="x y=z")
    ),
    "STOP 7": Stop(7),
    "STAGE 4 model=/new weight_version=v2": Stage(4, "/new", "v2"),
    "STAGE 4": Stage(4),
    "ATTACH 4 path=/my%20adapter": Attach(4, "/my adapter"),
    "DETACH 5f0c": Detach("5f0c"),
    "PING 3": Ping(3),
    "FLUSH 4": Flush(4),
    "LOAD 5 model=/my%20model weight_version=v2": Load(5, "/my model", "v2"),
}
REPLIES = {
    "READY 1 slots=16 ctx=8192 vocab=49152 logprobs=all max_top=1024 features=exact,prompt,ids,beams "
    "fingerprint=9f2c41d0": READY,
    "T 7 0 260": Token(7, 0, 260),
    "LP 7 0 -0.22265625 1 top=260:-0.22265625,253:-1.7265625": Logprob(
        7, 0, Scores(-0.22265625, 1, [260, 253], [-0.22265625, -1.7265625])
    ),
    "PLP 7 1 -2 9 ids=5:-inf,6:0": PromptLogprob(7, 1, Scores(-2.0, 9, [], [], [5, 6], [-math.inf, 0.0])),
    "LIVE 7 3 1,0 5:-0.5,9:-1.5": Live(7, 3, [1, 0], [5, 9], [-0.5, -1.5]),
    "BEAM 7 0 -0.5 -1.5 stop": Beam(7, 0, -0.5, -1.5, "stop"),
    "DONE 7 length generated=2 cached=0": Done(7, "length", 2),
    "ERR 7 invalid 100%25 wrong,%0Atwice": Error(7, "invalid", "100% wrong,\ntwice"),
    "PONG 3 steps=9 running=2": Pong(3, Status(steps=9, running=2)),
    "OK 4": Ok(4),
    "FAIL 5 no such folder": Fail(5, "no such folder"),
    "BYE": Bye(),
}

naturals = st.integers(0, 2**40)
texts = st.text(st.characters(exclude_categories=()), max_size=8) | st.text(" %=,\n\ud800", max_size=4)
doubles = st.floats(allow_nan=False, allow_infinity=False)
logprobs = st.floats(max_value=0.0, width=32)
id_tuples = st.lists(naturals, max_size=3).map(tuple)
pairs = st.lists(st.tuples(naturals, logprobs), max_size=4).map(
    lambda pairs: ([pair[0] for pair in pairs], [pair[1] for pair in pairs])
)
scores = st.builds(lambda value, rank, a, b: Scores(value, rank, *a, *b), logprobs, naturals, pairs, pairs)
params = st.builds(
    Params,
    seed=st.integers(-(2**63), 2**64 - 1),
    temperature=doubles,
    top_p=doubles,
    bias=st.lists(st.tuples(naturals, doubles), max_size=3).map(tuple),
    allowed=id_tuples,
    banned=st.lists(id_tuples.filter(bool), max_size=3).map(tuple),
    logprobs=st.none() | naturals,
    mode=st.sampled_from(["raw", "scaled", "processed"]),
    grammar_kind=st.sampled_from([None, "regex", "composed"]),
    grammar=texts,
    beam_stops=st.lists(texts, max_size=3).map(tuple),
    beam_specials=st.sampled_from(["skip", "spell"]),
    salt=texts,
)


@pytest.mark.parametrize(("decode", "examples"), [(decode_command, COMMANDS), (decode_reply, REPLIES)])
def test_every_line_has_its_documented_text(decode, examples):
    for line, message in examples.items():
        assert encode(message) == line
        assert decode(line) == message
        assert decode(" " + line.replace(" 7 ", "  7\t") + "\r") == message


@quick
@given(
    st.builds(Begin, naturals, naturals, st.lists(naturals, min_size=1, max_size=4), params)
    | st.builds(Load, naturals, texts, texts)
)
def test_commands_come_back_as_they_were_sent(command):
    line = encode(command)
    assert line.isascii() and line.isprintable()
    assert decode_command(line) == command


@quick
@given(
    st.builds(Logprob, naturals, naturals, scores)
    | st.builds(Error, naturals, st.just("grammar"), texts)
    | st.builds(Bye, texts)
    | st.builds(
        lambda model, names: Ready(slots=0, ctx=1, vocab=1, logprobs="none", model=model, processors=names),
        texts,
        st.frozensets(texts.filter(bool), max_size=2),
    )
)
def test_replies_come_back_as_they_were_sent(reply):
    line = encode(reply)
    assert line.isascii() and line.isprintable()
    assert decode_reply(line) == reply


def test_logprobs_keep_every_bit():
    patterns = [0, 0x80000000, 0x80000001, 0xFF7FFFFF, 0xFF800000, *range(0x80000000, 0xFF800000, 99_991)]
    values = list(struct.unpack(f"{len(patterns)}f", struct.pack(f"{len(patterns)}I", *patterns)))
    back = decode_reply(encode(Logprob(0, 0, Scores(-0.0, 1, patterns, values)))).scores
    assert [value.hex() for value in back.top_logprobs] == [value.hex() for value in values]
    assert back.logprob.hex() == (-0.0).hex()


def test_a_logprob_is_rounded_to_float32():
    scores = decode_reply("LP 0 0 -0.1 1 top=3:-0.1").scores
    assert scores.logprob == scores.top_logprobs[0] == -0.10000000149011612


def test_what_a_newer_engine_adds_is_ignored():
    for line, message in REPLIES.items():
        if not isinstance(message, Error | Fail | Bye):
            assert decode_reply(line.replace("beams", "beams,telepathy") + " novelty=1") == message
    assert decode_reply("ERR 1 melted too hot") == Error(1, "internal", "too hot")


@pytest.mark.parametrize(
    ("rest", "named"),
    [
        ("2 colour=red 1", "colour"),
        ("2 seed=1 seed=2 1", "seed"),
        ("2 seed=1_0 1", "seed"),
        ("2 top_p=most 1", "top_p"),
        ("2 mode=cooked 1", "mode"),
        ("2 allowed=1,-2 1", "allowed"),
        ("2 bias=1 1", "bias"),
        ("2 salt=%ff 1", "salt"),
        ("2 seed=1", "ids"),
        ("2 1.5", "int"),
        ("-2 1", "whole number"),
    ],
)
def test_an_unreadable_bgen_names_its_slot_and_the_cause(rest, named):
    with pytest.raises(BeginError, match=named) as caught:
        decode_command(f"BGEN 7 {rest}")
    assert caught.value.slot == 7


@pytest.mark.parametrize(
    "line",
    [
        "",
        "T 1 0",
        "T 1 0 -5",
        "T 1 0 5 6",
        "T 1 0 \u0665",
        "LP 1 0 -1 1 top=5",
        "LP 1 0 -1 1 top=5:nan",
        "LP 1 0 -1 1 top=5:-1,",
        "DONE 1 bored",
        "READY 1 slots=1",
        "STOP 1",
    ],
)
def test_a_malformed_reply_is_a_protocol_error(line):
    with pytest.raises(ProtocolError):
        decode_reply(line)


@settings(quick, max_examples=600)
@given(
    st.sampled_from([*COMMANDS, *REPLIES]),
    st.integers(0, 70),
    st.integers(0, 4),
    texts | st.sampled_from(["nan", "1e999", "9" * 5000, "[" * 5000, "],[", "-", ":", " resume=9 ", "true"]),
)
def test_a_damaged_line_raises_nothing_but_a_protocol_error(line, start, length, inserted):
    damaged = line[:start] + inserted + line[start + length :]
    decode = decode_command if line in COMMANDS else decode_reply
    try:
        message = decode(damaged)
    except ProtocolError:
        return
    assert encode(message).isascii()
    if isinstance(message, Begin) and refusal(READY, message) is None:
        assert all(0 <= token < READY.vocab for token in message.ids)
