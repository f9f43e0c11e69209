"""Speaks the protocol for an engine written in Python."""

import signal
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from logitline_protocol.codec import ProtocolError, decode_command, encode
from logitline_protocol.dispatch import Dispatcher, Input
from logitline_protocol.engine import Engine
from logitline_protocol.lines import Bye, Ping, Pong
from logitline_protocol.transport.listener import Listener, Receiver


def serve(engine: Engine, listener: Listener) -> None:
    """Run the engine in this thread until SIGTERM, SIGINT or the end of the listener's input.

    An exception out of the engine passes through, since its state can no longer be trusted.
    """
    host = Host(engine, listener)
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: host.shut_down())
    host.run()


class Host(Receiver):
    """PING is answered in whichever thread reads it. All else waits in a queue for the engine's thread."""

    def __init__(self, engine: Engine, listener: Listener) -> None:
        self._dispatcher = Dispatcher(engine)
        self._listener = listener
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._exhausted = False
        self._draining = False

    def run(self) -> None:
        self._listener.start(self)
        try:
            while not self._draining and (self._dispatcher.busy or not self._exhausted):
                if not self._dispatcher.busy:
                    self._inbox.get()()
                # Everything that has arrived joins this step.
                self._listener.poll()
                for _ in range(self._inbox.qsize()):
                    self._inbox.get()()
                self._send_replies()
                if not self._draining:
                    self._dispatcher.advance()
                    self._send_replies()
            if self._draining:
                self._dispatcher.drain()
                self._send_replies()
        finally:
            self._listener.close()

    def shut_down(self) -> None:
        """Safe in any thread, and in a signal handler."""
        self._inbox.put(partial(setattr, self, "_draining", True))

    def received(self, connection: int, lines: list[str]) -> list[str]:
        pongs = []
        commands: list[Input] = []
        for line in lines:
            try:
                command = decode_command(line)
            except ProtocolError as error:
                commands.append(error)
                continue
            if isinstance(command, Ping):
                pongs.append(encode(Pong(command.number, self._dispatcher.status())))
            else:
                commands.append(command)
        if commands:
            self._inbox.put(partial(self._handle, connection, commands))
        return pongs

    def lost(self, connection: int) -> None:
        self._inbox.put(partial(self._dispatcher.forget, connection))

    def exhausted(self) -> None:
        self._inbox.put(partial(setattr, self, "_exhausted", True))

    def _handle(self, connection: int, commands: list[Input]) -> None:
        for command in commands:
            self._dispatcher.handle(connection, command)

    def _send_replies(self) -> None:
        for connection, replies in self._dispatcher.take_replies().items():
            self._listener.send(connection, [encode(reply) for reply in replies])
            if isinstance(replies[-1], Bye):
                self._listener.drop(connection)
