import pytest

from logitline_protocol.codec import ProtocolError
from logitline_protocol.transport.framing import MAX_MESSAGE, Interrupted, LineBuffer, Numbering

STREAM = "T 1 0 5\n\nERR 1 invalid é\r\n \r\nDONE 2".encode()


@pytest.mark.parametrize("size", [1, 2, 7, len(STREAM)])
def test_lines_do_not_depend_on_how_the_stream_is_cut(size):
    buffer = LineBuffer()
    lines = [line for at in range(0, len(STREAM), size) for line in buffer.feed(STREAM[at : at + size])]
    assert lines == ["T 1 0 5", "ERR 1 invalid é\r"]
    assert buffer.feed(b" stop\n") == ["DONE 2 stop"]


def test_a_line_without_end_is_refused():
    buffer = LineBuffer()
    assert buffer.feed(bytes(MAX_MESSAGE)) == []
    with pytest.raises(ProtocolError, match="longer"):
        buffer.feed(b"x")


def test_bytes_that_are_not_utf8_are_refused():
    with pytest.raises(ProtocolError, match="UTF-8"):
        LineBuffer().feed(b"\xff\n")


def test_messages_are_numbered_from_zero():
    numbering = Numbering(b"abc")
    assert [*numbering.pack(["HELLO 1", "PING 0"]), *numbering.pack([])] == [
        b"abc 0\nHELLO 1\nPING 0\n",
        b"abc 1\n",
    ]


@pytest.mark.parametrize("header", [b"abc 2", b"abc 0", b"xyz 1", b""])
def test_a_gap_a_repeat_or_another_id_ends_the_connection(header):
    numbering = Numbering(b"abc")
    assert numbering.unpack(b"abc 0\nOK 1\n") == ["OK 1"]
    with pytest.raises(Interrupted):
        numbering.unpack(header + b"\nOK 2\n")


def test_a_huge_step_is_split_between_lines():
    lines = [letter * 3_000_000 for letter in "abcde"]
    messages = list(Numbering(b"abc").pack(lines))
    receiver = Numbering(b"abc")
    assert len(messages) == 3
    assert [line for message in messages for line in receiver.unpack(message)] == lines
