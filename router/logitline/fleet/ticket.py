"""The caller's end of one admitted request."""

import asyncio
from typing import Protocol, Self

from logitline.errors import RequestError
from logitline_protocol.lines import SlotLine


class Handle(Protocol):
    """What a ticket can ask of the fleet."""

    def stop(self, index: int) -> None: ...

    def abort(self) -> None: ...

    def close(self) -> None: ...

    def caught_up(self) -> None: ...


class Ticket:
    """Iterating gives lists of lines whose `slot` is the sequence's index, until each has had its DONE.

    A failure raises RequestError after the lines that came before it. Failover cannot be seen.
    """

    __slots__ = ("_failure", "_handle", "_over", "_reader", "fingerprint", "unread", "weight_version")

    def __init__(self, handle: Handle) -> None:
        self.fingerprint = ""  # both are set by the time that the first lines come
        self.weight_version = ""
        self.unread: list[SlotLine] = []
        self._handle = handle
        self._reader: asyncio.Future[None] | None = None
        self._over = False
        self._failure: RequestError | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[SlotLine]:
        while not self.unread:
            if self._failure is not None:
                raise self._failure
            if self._over:
                raise StopAsyncIteration
            self._handle.caught_up()
            if not (self.unread or self._over):
                self._reader = asyncio.get_running_loop().create_future()
                await self._reader
        lines, self.unread = self.unread, []
        return lines

    def stop(self, index: int) -> None:
        """End one sequence early. Nothing more comes for it but DONE cancel, which has the cache counts."""
        self._handle.stop(index)

    def abort(self) -> None:
        """End every open sequence with DONE cancel."""
        self._handle.abort()

    def close(self) -> None:
        """Free all that the request holds. Always call it; a second call does nothing."""
        self._handle.close()
        self.unread = []

    # The fleet's side.

    def wake(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None and not reader.done():
            reader.set_result(None)

    def finish(self, failure: RequestError | None = None) -> None:
        self._over = True
        self._failure = failure
        self.wake()
