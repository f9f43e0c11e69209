"""What passes between the worker and a grammar process."""

import os
import socket
import weakref
from typing import TypeVar

import msgspec
from msgspec import Struct

Message = TypeVar("Message")

_LENGTH_BYTES = 4


class Compiled(Struct):
    failure: str = ""
    grown: int = 0  # bytes of memory


class Question(Struct):
    tokens: list[int]  # the output from the last answer's position on
    draft: list[int]
    has_stop_ids: bool  # if not, the checkpoint's end ids are allowed where the grammar can end


class Allowed(Struct):
    bits: bytes
    can_end: bool


class Answer(Struct):
    position: int  # the length of output that it is about, which is short of what was sent if time ran out
    allowed: list[Allowed]  # there, and then after each drafted token
    failure: str
    seconds: float
    grown: int


class Channel:
    """One end of a socket. A process ends when the worker closes the other."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self.close = weakref.finalize(self, end.close)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object) -> None:
        data = msgspec.msgpack.encode(message)
        self._socket.sendall(len(data).to_bytes(_LENGTH_BYTES) + data, socket.MSG_NOSIGNAL)

    def receive(self, shape: type[Message]) -> Message:
        """Raises EOFError if the other side has gone."""
        return msgspec.msgpack.decode(self._read(int.from_bytes(self._read(_LENGTH_BYTES))), type=shape)

    def ask_for_child(self, *files: int) -> "Channel":
        """A channel to a fork of the process, which also gets `files`. It does not wait for the fork."""
        ours, theirs = socket.socketpair()
        channel = Channel(ours)
        with theirs:
            socket.send_fds(self._socket, [b"f"], [theirs.fileno(), *files], socket.MSG_NOSIGNAL)
        return channel

    def fork_on_demand(self) -> tuple["Channel", list[int]]:
        """Returns only in the children, each of which has told the worker that it has started."""
        while files := socket.recv_fds(self._socket, 1, 2)[1]:
            if os.fork() == 0:
                self.close()
                channel = Channel(socket.socket(fileno=files[0]))
                channel.send(True)
                return channel, files[1:]
            for file in files:
                os.close(file)
        raise EOFError

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (part := self._socket.recv(size - len(data), socket.MSG_WAITALL)):
                raise EOFError
            data += part
        return data
