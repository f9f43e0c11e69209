"""The connection between rank 0 and one other rank, by which each also knows that the other lives."""

import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

import msgspec

from logitline_worker.backends.group.messages import AnyMessage, Beat, Leave, Message

Lose = Callable[[str], None]  # takes the reason for which the group cannot go on, in any thread

START_SECONDS = 300.0  # of silence at the start, when imports keep a process from beating
_BEAT_SECONDS = 0.2
_LENGTH_BYTES = 8
_DECODER = msgspec.msgpack.Decoder(AnyMessage)


def framed(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(_LENGTH_BYTES) + body


def receive(connection: socket.socket, patience: Callable[[], float], limit: int = 2**40) -> Message:
    """Raises OSError. Only time spent waiting counts, so a process that was itself held up blames nobody."""

    def read(count: int) -> bytearray:
        data, silent = bytearray(count), 0.0
        rest, poll = memoryview(data), select.poll()
        poll.register(connection, select.POLLIN)
        while rest:
            if poll.poll(1000 * _BEAT_SECONDS):
                if not (size := connection.recv_into(rest)):
                    raise ConnectionError("it has ended")
                rest, silent = rest[size:], 0.0
            elif (silent := silent + _BEAT_SECONDS) >= patience():
                raise TimeoutError(f"it has not answered for {patience():.3g} s")
        return data

    if (length := int.from_bytes(read(_LENGTH_BYTES))) <= limit:
        with suppress(msgspec.DecodeError):
            message: Message = _DECODER.decode(read(length))
            return message
    raise ConnectionError("it is not a rank of this release")


class Link:
    def __init__(self, connection: socket.socket, rank: int, lose: Lose) -> None:
        """`rank` is that of the other end."""
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.rank, self.patience = rank, START_SECONDS
        self.inbox: SimpleQueue[Message] = SimpleQueue()
        self.own_host: str = connection.getsockname()[0]
        self.other_host: str = connection.getpeername()[0]
        self._connection, self._lose = connection, lose
        self._sending = threading.Lock()
        self._is_open = True
        for work in self._listen, self._beat:
            threading.Thread(target=work, name=f"rank {rank}", daemon=True).start()

    def send(self, frame: bytes) -> None:
        # The listening thread reports a connection that is broken.
        with self._sending, suppress(OSError):
            self._connection.sendall(frame)

    def let_go(self) -> None:
        """From now on, the other rank may end."""
        self._is_open = False

    def _listen(self) -> None:
        try:
            while True:
                message = receive(self._connection, lambda: self.patience)
                if isinstance(message, Leave):
                    self.let_go()
                    if message.reason:
                        self._lose(f"rank {self.rank} has failed: {message.reason}")
                if not isinstance(message, Beat):
                    self.inbox.put(message)
        except OSError as error:
            if self._is_open:
                self._lose(f"rank {self.rank} is lost: {error.strerror or error}")
        self._connection.close()

    def _beat(self) -> None:
        while self._is_open:
            self.send(framed(Beat()))
            time.sleep(_BEAT_SECONDS)
