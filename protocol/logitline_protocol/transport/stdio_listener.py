"""One connection on stdin and stdout."""

import os
import sys
import threading
from contextlib import suppress

from logitline_protocol.codec import ProtocolError, encode
from logitline_protocol.lines import Bye
from logitline_protocol.transport.framing import LineBuffer, join_lines
from logitline_protocol.transport.listener import Listener, Receiver


class StdioListener(Listener):
    """At the end of input, open slots run to their end, so that commands can be piped in."""

    address = "stdio"
    _receiver: Receiver

    def __init__(self, *, exit_with_stdin: bool = False) -> None:
        self._exit_with_stdin = exit_with_stdin
        self._lock = threading.Lock()
        # Whatever else writes to stdout from now on, in Python or in C, goes to stderr.
        sys.stdout.flush()
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)

    def start(self, receiver: Receiver) -> None:
        self._receiver = receiver
        threading.Thread(target=self._read, name="listener", daemon=True).start()

    def poll(self) -> None:
        """The reading thread hands over every line as it comes."""

    def send(self, connection: int, lines: list[str]) -> None:
        try:
            with self._lock:
                if not self._output.closed:
                    self._output.write(join_lines(lines))
                    self._output.flush()
        except OSError:
            self.drop(connection)

    def drop(self, connection: int) -> None:
        self.close()
        self._receiver.lost(connection)
        self._receiver.exhausted()

    def close(self) -> None:
        with self._lock, suppress(OSError):
            self._output.close()

    def _read(self) -> None:
        buffer = LineBuffer()
        try:
            while data := os.read(0, 2**18):
                self._deliver(buffer.feed(data))
            self._deliver(buffer.feed(b"\n"))
        except (ProtocolError, OSError) as error:
            self.send(0, [encode(Bye(str(error)))])
            self.drop(0)
        if self._exit_with_stdin:
            os._exit(0)
        self._receiver.exhausted()

    def _deliver(self, lines: list[str]) -> None:
        if answers := self._receiver.received(0, lines):
            self.send(0, answers)
