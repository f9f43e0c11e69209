"""What is still to be sent on one connection."""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial

from logitline_protocol.lines import Begin, Command
from logitline_protocol.links import Link
from logitline_protocol.sharing import Lender, size_of

_VALUES_PER_MESSAGE = 65_536  # writing out more at once would hold up every stream


class Outbox:
    """All that is decided in one turn of the loop goes out as one message, and so into one step."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._lender = Lender()
        # Lending writes a value out, so it too waits for its turn.
        self._queue: deque[Callable[[], list[Command]]] = deque()

    def send(self, command: Command) -> None:
        self._put(lambda: [command])

    def lend(self, begin: Begin, holder: object) -> None:
        """Send a BGEN to an engine that declares `share`."""
        self._put(partial(self._lender.begin, begin, holder))

    def release(self, holder: object) -> None:
        if self._queue or self._lender.has_lent(holder):  # what is queued may still lend
            self._put(partial(self._lender.release, holder))

    def clear(self) -> None:
        self._queue.clear()
        self._lender = Lender()

    def _put(self, commands: Callable[[], list[Command]]) -> None:
        if not self._queue:
            asyncio.get_running_loop().call_soon(self._send_message)
        self._queue.append(commands)

    def _send_message(self) -> None:
        message: list[Command] = []
        size = 0
        while self._queue and size <= _VALUES_PER_MESSAGE:
            commands = self._queue.popleft()()
            size += sum(map(size_of, commands))
            message += commands
        if self._queue:
            asyncio.get_running_loop().call_soon(self._send_message)
        if message:
            self._link.send(message)
