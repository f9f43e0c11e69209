"""Any number of connections on one ZeroMQ ROUTER socket."""

import itertools
import selectors
import threading
import time
from dataclasses import dataclass

import zmq

from logitline_protocol.codec import ProtocolError, encode
from logitline_protocol.lines import Bye
from logitline_protocol.transport.curve import secure_engine
from logitline_protocol.transport.framing import MAX_MESSAGE, Interrupted, Numbering, connection_id
from logitline_protocol.transport.listener import Listener, Receiver, SetupError
from logitline_protocol.transport.sockets import readable

LEASE_SECONDS = 30.0
_PATROL_SECONDS = 0.5
_LINGER_SECONDS = 1
_FIRST_FRAME = int(zmq.SNDMORE | zmq.DONTWAIT)


@dataclass
class _Connection:
    number: int
    route: bytes
    numbering: Numbering
    heard_at: float


class ZmqListener(Listener):
    """The engine's thread and a watching thread share the socket under a lock.

    So a step's lines leave without a change of thread, and the watcher wakes only for input.
    """

    _receiver: Receiver

    def __init__(self, address: str, key: str | None = None, *, lease: float = LEASE_SECONDS) -> None:
        self._lease = lease
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._by_route: dict[bytes, _Connection] = {}
        self._by_number: dict[int, _Connection] = {}
        self._context = zmq.Context()
        self._socket: zmq.Socket[bytes] = self._context.socket(zmq.ROUTER)
        self._socket.sndhwm = 0  # the lease bounds what a router that does not read can pile up
        self._socket.router_mandatory = True
        self._socket.maxmsgsize = MAX_MESSAGE
        self._socket.ipv6 = "[" in address
        if key and address.startswith("tcp://"):
            secure_engine(self._socket, key)
        try:
            self._socket.bind(address)
        except zmq.ZMQError as error:
            self.close()
            raise SetupError(f"cannot listen on {address}: {zmq.strerror(error.errno or 0)}") from None
        self.address = self._socket.get_string(zmq.LAST_ENDPOINT)

    def start(self, receiver: Receiver) -> None:
        self._receiver = receiver
        selector = selectors.DefaultSelector()
        selector.register(self._socket.FD, selectors.EVENT_READ)
        threading.Thread(target=self._watch, args=(selector,), name="listener", daemon=True).start()

    def poll(self) -> None:
        with self._lock:
            self._collect()

    def send(self, connection: int, lines: list[str]) -> None:
        with self._lock:
            if connection in self._by_number:
                self._send(self._by_number[connection], lines)
                # The descriptor signals only changes, and a send may have used up the signal.
                self._collect()

    def drop(self, connection: int) -> None:
        with self._lock:
            if connection in self._by_number:
                self._forget(self._by_number[connection])

    def close(self) -> None:
        with self._lock:
            self._by_number.clear()
            self._socket.close(linger=1000 * _LINGER_SECONDS)
        # Despite the linger, this may never return if a peer leaves at the same moment.
        ending = threading.Thread(target=self._context.term, name="closing", daemon=True)
        ending.start()
        ending.join(2 * _LINGER_SECONDS)

    def _watch(self, selector: selectors.BaseSelector) -> None:
        patrol_at = time.monotonic() + _PATROL_SECONDS
        with selector:
            while True:
                with self._lock:
                    if self._socket.closed:
                        return
                    self._collect()
                    if (now := time.monotonic()) >= patrol_at:
                        patrol_at = now + _PATROL_SECONDS
                        self._patrol(now)
                        self._collect()
                selector.select(patrol_at - now)

    def _patrol(self, now: float) -> None:
        for connection in list(self._by_number.values()):
            if now - connection.heard_at > self._lease:
                self._dismiss(connection, f"nothing came for {self._lease:g} seconds")
            else:
                # ZeroMQ reveals that a peer has gone only by refusing a message for it.
                self._send(connection, [])

    def _collect(self) -> None:
        while not self._socket.closed and readable(self._socket):
            route, *frames = self._socket.recv_multipart()
            connection = self._by_route.get(route) or self._admit(route, frames[0])
            connection.heard_at = time.monotonic()
            try:
                if len(frames) > 1:
                    raise ProtocolError("a message must be one frame")
                lines = connection.numbering.unpack(frames[0])
            except (Interrupted, ProtocolError) as error:
                self._dismiss(connection, str(error))
                continue
            if answers := self._receiver.received(connection.number, lines):
                self._send(connection, answers)

    def _admit(self, route: bytes, message: bytes) -> _Connection:
        connection = _Connection(next(self._numbers), route, Numbering(connection_id(message)), 0.0)
        self._by_route[route] = self._by_number[connection.number] = connection
        return connection

    def _send(self, connection: _Connection, lines: list[str]) -> None:
        try:
            for message in connection.numbering.pack(lines):
                self._socket.send(connection.route, _FIRST_FRAME)
                self._socket.send(message)
        except zmq.ZMQError:
            self._forget(connection)

    def _dismiss(self, connection: _Connection, reason: str) -> None:
        self._send(connection, [encode(Bye(reason))])
        self._forget(connection)

    def _forget(self, connection: _Connection) -> None:
        if self._by_number.pop(connection.number, None):
            del self._by_route[connection.route]
            self._receiver.lost(connection.number)
