import pytest

from logitline_protocol.codec import ProtocolError, decode_command, decode_reply
from logitline_protocol.fake import FakeModel
from logitline_protocol.lines import Done, Error, Experts, Logprob
from logitline_protocol.slot import SlotState

BEGINS = [
    decode_command(f"BGEN 1 {rest}")
    for rest in (
        "3 5,6,7",
        "0 prompt_logprobs=0 5,6,7",
        "3 logprobs=2 ids=9,8 prompt_logprobs=1 prompt_start=2 5,6,7,8",
        "4 logprobs=0 prompt_logprobs=0 resume=2 5,6,7,8",
        "2 resume=2 5,6,7",
        "5 stop_ids=7 resume=1 5,6,7",
        "5 allowed=2 stop_ids=2 logprobs=3 mode=processed 5",
        "2 logprobs=1 beams=2 prompt_logprobs=0 5,6",
        "3 logprobs=1 beams=2 live=1 5,6",
    )
]


def follow(begin, lines):
    state = SlotState(begin, vocab=49152)
    for line in lines:
        state.accept(line)
    return state


@pytest.mark.parametrize("begin", BEGINS)
def test_a_whole_reply_ends_the_slot_with_its_last_line(begin):
    lines = FakeModel().lines(begin)
    assert not follow(begin, lines[:-1]).ended
    assert follow(begin, lines).ended


@pytest.mark.parametrize("begin", BEGINS)
def test_any_line_that_is_lost_repeated_or_late_is_noticed(begin):
    lines = FakeModel().lines(begin)
    for at, line in enumerate(lines):
        damaged = [[*lines[:at], line, *lines[at:]]]
        if after := lines[at + 1 :]:
            damaged += [[*lines[:at], *after], [*lines[:at], after[0], line, *after[1:]]]
        for reply in damaged:
            with pytest.raises(ProtocolError):
                follow(begin, reply)


@pytest.mark.parametrize("begin", BEGINS)
def test_err_may_come_anywhere_and_cancel_anywhere_but_before_an_lp(begin):
    lines = FakeModel().lines(begin)
    for at, line in enumerate(lines):
        assert follow(begin, [*lines[:at], Error(1, "internal", "")]).ended
        if isinstance(line, Logprob):
            with pytest.raises(ProtocolError, match="no LP line"):
                follow(begin, [*lines[:at], Done(1, "cancel")])
        else:
            assert follow(begin, [*lines[:at], Done(1, "cancel")]).ended


@pytest.mark.parametrize(
    ("begin", "reply", "complaint"),
    [
        ("1", "T 1 0 5|LP 1 0 -1 1", "not due"),
        ("1", "PLP 1 1 -1 1", "not due"),
        ("1", "BEAM 1 0 -1 -1 length", "not due"),
        ("1", "T 1 0 49152", "vocabulary"),
        ("1", "T 1 0 5|T 1 1 5", "after the last"),
        ("3 stop_ids=5", "T 1 0 5|T 1 1 6", "after the last"),
        ("2", "T 1 0 5|DONE 1 length generated=1", "1 of 2"),
        ("2", "T 1 0 5|DONE 1 stop generated=1", "without a stop token"),
        ("1", "T 1 0 5|DONE 1 length generated=2", "counts 2"),
        ("1 logprobs=0", "T 1 0 5|LP 1 0 nan 1", "out of range"),
        ("1 logprobs=0", "T 1 0 5|LP 1 0 0.5 1", "out of range"),
        ("1 logprobs=0", "T 1 0 5|LP 1 0 -1 0", "out of range"),
        ("1 logprobs=1", "T 1 0 5|LP 1 0 -1 1", "0 alternatives"),
        ("1 logprobs=1", "T 1 0 5|LP 1 0 -1 1 top=5:-1,6:-2", "2 alternatives"),
        ("1 logprobs=1", "T 1 0 5|LP 1 0 -1 1 top=5:1e39", "above 0"),
        ("1 logprobs=1", "T 1 0 5|LP 1 0 -1 1 top=99999:-1", "vocabulary"),
        ("1 logprobs=0 ids=3,4", "T 1 0 5|LP 1 0 -1 1 ids=4:-1,3:-1", "named ids"),
        ("1 beams=1", "BEAM 1 0 nan -1 length", "impossible"),
        ("2 beams=2", "LIVE 1 0 0 5:-1", "not due"),
        ("1 beams=2 live=1", "LIVE 1 0 0 5:-1", "not due"),
        ("3 beams=2 live=1", "LIVE 1 1 0 5:-1", "not due"),
        ("3 beams=2 live=1", "BEAM 1 0 -1 -1 stop|LIVE 1 0 0 5:-1", "not due"),
        ("3 beams=2 live=1", "LIVE 1 0 0,0,0 5:-1,6:-1,7:-1", "too many"),
        ("3 beams=2 live=1", "LIVE 1 0 0,0 5:-1", "parents"),
        ("3 beams=2 live=1", "LIVE 1 0 0 5:-1|LIVE 1 1 1 5:-2", "parents"),
        ("3 beams=2 live=1", "LIVE 1 0 0 5:1", "above 0"),
        ("3 beams=2 live=1", "LIVE 1 0 0 49152:-1", "vocabulary"),
        ("3 beams=2 live=1 logprobs=0", "LIVE 1 0 0,0 5:-1,6:-2|LP 1 0 -1 1|LIVE 1 1 0 5:-2", "no LP"),
        ("2 beams=1 live=1", "BEAM 1 0 -1 -2 length|T 1 0 5|T 1 1 5", "no LIVE"),
    ],
)
def test_a_line_that_does_not_fit_the_request_is_refused(begin, reply, complaint):
    with pytest.raises(ProtocolError, match=complaint):
        follow(decode_command(f"BGEN 1 {begin} 8,9"), map(decode_reply, reply.split("|")))


@pytest.mark.parametrize(
    "rest", ["3 experts=0 5,6,7", "0 experts=1 5,6,7", "3 experts=1 resume=1 logprobs=0 5,6,7"]
)
def test_routed_experts_that_are_lost_repeated_or_of_another_number_are_noticed(rest):
    begin = decode_command(f"BGEN 1 {rest}")
    lines = FakeModel(routed=4).lines(begin)
    assert follow(begin, lines).ended
    places = [at for at, line in enumerate(lines) if isinstance(line, Experts)]
    assert lines[places[-1]].position == len(begin.ids) - begin.params.resume + begin.max_new - 2
    for at in places:
        for reply in [*lines[:at], *lines[at + 1 :]], [*lines[: at + 1], *lines[at:]]:
            with pytest.raises(ProtocolError):
                follow(begin, reply)
    with pytest.raises(ProtocolError, match="routing"):
        SlotState(begin, routed=6).accept(lines[places[0]])
