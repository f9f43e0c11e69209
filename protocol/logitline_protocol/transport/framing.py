"""Lines in a byte stream and in numbered messages. No I/O."""

from collections.abc import Iterator

from logitline_protocol.codec import ProtocolError

MAX_MESSAGE = 2**26  # bytes, and so the limit of a line too
_FULL_MESSAGE = 2**23  # a sender starts another message rather than pass this


class Interrupted(Exception):
    """A message was lost or belongs to another connection, so this one is over."""


def join_lines(lines: list[str]) -> bytes:
    return "\n".join([*lines, ""]).encode()


def _split_lines(data: bytes | bytearray) -> list[str]:
    try:
        return [line for line in data.decode().split("\n") if line and not line.isspace()]
    except UnicodeDecodeError:
        raise ProtocolError("a line is not UTF-8") from None


class LineBuffer:
    """Cuts a byte stream into lines, and drops the blank ones."""

    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, data: bytes) -> list[str]:
        whole, newline, rest = data.rpartition(b"\n")
        lines = []
        if newline:
            lines = _split_lines(self._partial + whole)
            self._partial.clear()
        self._partial += rest
        if len(self._partial) > MAX_MESSAGE:
            raise ProtocolError(f"a line is longer than {MAX_MESSAGE} bytes")
        return lines


def connection_id(message: bytes) -> bytes:
    return message[:64].partition(b" ")[0]


class Numbering:
    """One side of a connection. Each message opens with the line `ID NUMBER`, counted from 0 each way."""

    def __init__(self, connection: bytes) -> None:
        self._connection = connection
        self._sent = 0
        self._received = 0

    def pack(self, lines: list[str]) -> Iterator[bytes]:
        """One message, unless the lines are very many."""
        start = size = 0
        for end, line in enumerate(lines):
            if size and size + len(line) > _FULL_MESSAGE:
                yield self._message(lines[start:end])
                start, size = end, 0
            size += len(line) + 1
        yield self._message(lines[start:])

    def unpack(self, message: bytes) -> list[str]:
        header, _, body = message.partition(b"\n")
        if header != b"%b %d" % (self._connection, self._received):
            raise Interrupted(f"message {self._received} of this connection was due, and another came")
        self._received += 1
        return _split_lines(body)

    def _message(self, lines: list[str]) -> bytes:
        self._sent += 1
        return b"%b %d\n%b" % (self._connection, self._sent - 1, join_lines(lines))
