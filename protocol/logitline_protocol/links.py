"""The router's end of one connection to an engine, on asyncio. A link is never opened again."""

import asyncio
import secrets
from collections import deque
from collections.abc import Iterable
from typing import Protocol

import zmq
from zmq.utils.monitor import parse_monitor_message

from logitline_protocol.codec import decode_reply, encode
from logitline_protocol.lines import Command, Reply
from logitline_protocol.transport.curve import KEY_VARIABLE, secure_router
from logitline_protocol.transport.framing import MAX_MESSAGE, Interrupted, LineBuffer, Numbering, join_lines
from logitline_protocol.transport.sockets import readable

__all__ = ["KEY_VARIABLE", "Link", "LinkClosed", "StdioLink", "ZmqLink"]

_PORTION = 2**18  # bytes that are decoded before the event loop has a turn


class LinkClosed(Exception):
    """The connection is over. The message says why."""


class Link(Protocol):
    def send(self, commands: Iterable[Command]) -> None:
        """Send commands together. Never blocks, and does nothing on a link that has closed."""

    async def receive(self) -> list[Reply]:
        """At least one line. Raises ProtocolError, or LinkClosed once all that arrived has been read."""

    def close(self) -> None: ...


class StdioLink(Link):
    """To an engine's stdout and stdin."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._buffer = LineBuffer()

    def send(self, commands: Iterable[Command]) -> None:
        if not self._writer.is_closing():
            self._writer.write(join_lines([encode(command) for command in commands]))

    async def receive(self) -> list[Reply]:
        while True:
            try:
                data = await self._reader.read(_PORTION)
            except OSError as error:
                raise LinkClosed(f"cannot read from the engine: {error}") from None
            if not data:
                raise LinkClosed("the engine closed its output")
            if lines := self._buffer.feed(data):
                return [decode_reply(line) for line in lines]

    def close(self) -> None:
        self._writer.close()


class ZmqLink(Link):
    """To an ipc:// or tcp:// address, where it waits for an engine to listen. `key` secures tcp only.

    Create it on a running event loop. An address that ZeroMQ cannot use gives a link that is closed.
    """

    def __init__(self, address: str, key: str | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        self._numbering = Numbering(secrets.token_hex(8).encode())
        self._messages: deque[bytes] = deque()
        self._lines: deque[str] = deque()
        self._changed = asyncio.Event()
        self._closed_because = ""
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
        self._socket = context.socket(zmq.DEALER)
        self._socket.linger = 0
        self._socket.sndhwm = 0
        self._socket.maxmsgsize = MAX_MESSAGE
        self._socket.reconnect_ivl = 25
        self._socket.ipv6 = "[" in address
        self._greeted = False
        self._monitor = self._socket.get_monitor_socket(
            zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED,
            f"inproc://monitor-{secrets.token_hex(8)}",
        )
        self._loop.add_reader(self._socket.FD, self._collect)
        self._loop.add_reader(self._monitor.FD, self._watch)
        if key and address.startswith("tcp://"):
            secure_router(self._socket, key)
        try:
            self._socket.connect(address)
        except zmq.ZMQError as error:
            self._end(f"cannot connect: {error}")
        self._watch()

    def send(self, commands: Iterable[Command]) -> None:
        if self._closed_because:
            return
        try:
            for message in self._numbering.pack([encode(command) for command in commands]):
                self._socket.send(message, zmq.DONTWAIT)
        except zmq.Again:  # the queue has no limit, so ZeroMQ has given the peer up
            self._watch()
            self._end("the engine disconnected")
        # The descriptor signals only changes, and a send may have used up the signal.
        self._collect()

    async def receive(self) -> list[Reply]:
        while True:
            if self._lines:
                return self._decode_some()
            if self._messages:
                try:
                    self._lines += self._numbering.unpack(self._messages.popleft())
                except Interrupted as error:
                    self._end(str(error))
                    self._messages.clear()
            elif self._closed_because:
                raise LinkClosed(self._closed_because)
            else:
                self._changed.clear()
                await self._changed.wait()

    def close(self) -> None:
        self._end("the link was closed")

    def _decode_some(self) -> list[Reply]:
        replies, size = [], 0
        while self._lines and size < _PORTION:
            size += len(self._lines[0])
            replies.append(decode_reply(self._lines.popleft()))
        return replies

    def _collect(self) -> None:
        while not self._socket.closed and readable(self._socket):
            self._messages.append(self._socket.recv())
            self._changed.set()

    def _watch(self) -> None:
        while not self._monitor.closed and readable(self._monitor):
            if parse_monitor_message(self._monitor.recv_multipart())["event"] != zmq.EVENT_DISCONNECTED:
                self._greeted = True
            elif self._greeted:
                self._end("the engine disconnected")
            else:
                self._end(f"the handshake failed: is {KEY_VARIABLE} the same on both sides?")

    def _end(self, reason: str) -> None:
        if self._closed_because:
            return
        self._collect()
        self._closed_because = reason
        self._changed.set()
        self._socket.disable_monitor()
        for socket in (self._monitor, self._socket):
            self._loop.remove_reader(socket.FD)
            socket.close(linger=0)
