"""Speaks the protocol for an engine written in Python."""

import re
import signal
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from logitline_protocol.borrowed import Borrowed
from logitline_protocol.codec import ProtocolError, decode_command, encode
from logitline_protocol.dispatch import Dispatcher, Reading
from logitline_protocol.engine import HostedEngine
from logitline_protocol.lines import Bye, Ping, Pong, Share, Unshare
from logitline_protocol.transport.listener import Listener, Receiver

_PING = re.compile(r"\s*PING\s+([0-9]{1,100})\s*")
_INPUT_SECONDS = 0.1  # of parsing and admitting, between two steps


def serve(engine: HostedEngine, listener: Listener) -> None:
    """Run the engine in this thread until SIGTERM, SIGINT or the end of the listener's input.

    An exception out of the engine passes through, since its state can no longer be trusted.
    """
    host = Host(engine, listener)
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: host.shut_down())
    host.run()


class Host(Receiver):
    """PING is answered in whichever thread reads it. All else is parsed in the engine's thread."""

    def __init__(self, engine: HostedEngine, listener: Listener) -> None:
        self._readings: SimpleQueue[Reading | None] = SimpleQueue()
        self._dispatcher = Dispatcher(engine, self._readings.put)
        self._listener = listener
        self._inbox: SimpleQueue[list[Callable[[], None]]] = SimpleQueue()
        self._backlog: deque[Callable[[], None]] = deque()
        self._borrowed: defaultdict[int, Borrowed] = defaultdict(Borrowed)
        self._exhausted = False
        self._draining = False

    def run(self) -> None:
        self._listener.start(self)
        threading.Thread(target=self._read, name="reading", daemon=True).start()
        try:
            while not self._draining and (
                self._dispatcher.busy or self._dispatcher.readings or not self._exhausted
            ):
                self._take_input()
                self._send_replies()
                if not self._draining:
                    self._dispatcher.advance()
                    self._send_replies()
            if self._draining:
                self._dispatcher.drain()
                self._send_replies()
        finally:
            self._readings.put(None)
            self._listener.close()

    def shut_down(self) -> None:
        """Safe in any thread, and in a signal handler."""
        self._inbox.put([partial(setattr, self, "_draining", True)])

    def received(self, connection: int, lines: list[str]) -> list[str]:
        pongs = []
        others: list[Callable[[], None]] = []
        for line in lines:
            if ping := _PING.fullmatch(line):
                pongs.append(encode(Pong(int(ping[1]), self._dispatcher.status())))
            else:
                others.append(partial(self._handle, connection, line))
        if others:
            self._inbox.put(others)
        return pongs

    def lost(self, connection: int) -> None:
        self._inbox.put([partial(self._forget, connection)])

    def exhausted(self) -> None:
        self._inbox.put([partial(setattr, self, "_exhausted", True)])

    def _read(self) -> None:
        """Weights and adapters are read here, while the steps go on."""
        for reading in iter(self._readings.get, None):
            try:
                self._inbox.put([reading()])
            except Exception as error:
                self._inbox.put([partial(_raise, error)])

    def _take_input(self) -> None:
        """Everything that has arrived joins the next step, unless that would keep running slots waiting."""
        if not (self._dispatcher.busy or self._backlog):
            self._backlog += self._inbox.get()
        self._listener.poll()
        for _ in range(self._inbox.qsize()):
            self._backlog += self._inbox.get()
        deadline = time.monotonic() + _INPUT_SECONDS
        while self._backlog and time.monotonic() < deadline:
            self._backlog.popleft()()

    def _handle(self, connection: int, line: str) -> None:
        borrowed = self._borrowed[connection]
        try:
            command = decode_command(line, borrowed)
        except ProtocolError as error:
            self._dispatcher.handle(connection, error)
            return
        match command:
            case Share(number, text):
                borrowed.keep(number, text)
            case Unshare(number):
                borrowed.drop(number)
            case Ping(number):
                self._listener.send(connection, [encode(Pong(number, self._dispatcher.status()))])
            case _:
                self._dispatcher.handle(connection, command)

    def _forget(self, connection: int) -> None:
        self._borrowed.pop(connection, None)
        self._dispatcher.forget(connection)

    def _send_replies(self) -> None:
        for connection, replies in self._dispatcher.take_replies().items():
            self._listener.send(connection, [encode(reply) for reply in replies])
            if isinstance(replies[-1], Bye):
                self._listener.drop(connection)


def _raise(error: Exception) -> None:
    raise error
