"""The caller's end of one admitted request."""

import asyncio
from typing import Protocol, Self

from logitline.errors import RequestError
from logitline.fleet.rules.binding import Binding
from logitline_protocol.lines import Done, Live, Logprob, PromptLogprob, SlotLine

_VALUES_PER_LINE = 32  # a line counts once more for every so many logprobs in it


class Handle(Protocol):
    """What a ticket can ask of the fleet."""

    def stop(self, index: int) -> None: ...

    def close(self) -> None: ...

    def caught_up(self) -> None: ...


class Ticket:
    """Iterating gives lists of lines whose `slot` is the sequence's index, until each has had its DONE.

    A failure raises RequestError after the lines that came before it. Failover cannot be seen.
    """

    __slots__ = (
        "_backlog",
        "_failure",
        "_handle",
        "_measured",
        "_reader",
        "_stopped",
        "bindings",
        "unread",
    )

    def __init__(self, handle: Handle) -> None:
        self.bindings: list[Binding] = []  # one, unless the weights change in the middle of the reply
        self.unread: list[SlotLine] = []
        self._handle: Handle | None = handle  # until the request is over
        self._reader: asyncio.Future[None] | None = None
        self._measured = self._backlog = 0  # the size of the first so many unread lines
        self._stopped: set[int] = set()
        self._failure: RequestError | None = None

    @property
    def fingerprint(self) -> str:
        """Of the weights that it started on. It is known by the time that the first lines come."""
        return self.bindings[0].fingerprint

    @property
    def weight_version(self) -> str:
        return self.bindings[0].weight_version

    @property
    def exhausted(self) -> bool:
        """Whether iterating would only stop."""
        return not (self._handle or self.unread or self._failure)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[SlotLine]:
        while not (lines := self._take()):
            if self._failure is not None:
                raise self._failure
            if self._handle is None:
                raise StopAsyncIteration
            self._handle.caught_up()
            if self._handle and not self.unread:
                self._reader = asyncio.get_running_loop().create_future()
                await self._reader
        return lines

    def stop(self, index: int) -> None:
        """End one sequence early. Nothing more comes for it but DONE cancel, which has the cache counts."""
        self._stopped.add(index)
        if self._handle:
            self._handle.stop(index)

    def close(self) -> None:
        """Free all that the request holds. Always call it; a second call does nothing."""
        if self._handle:
            self._handle.close()
        self.unread = []

    def _take(self) -> list[SlotLine]:
        lines, self.unread = self.unread, []
        self._measured = self._backlog = 0
        if self._stopped:
            # Here and not in `stop`, which would make a pass over the lines for each sequence.
            stopped, self._stopped = self._stopped, set()
            lines = [line for line in lines if line.slot not in stopped or isinstance(line, Done)]
            for line in lines:
                if line.slot in stopped and isinstance(line, Done):
                    line.reason = "cancel"
        return lines

    # The fleet's side.

    def backlog(self) -> int:
        """The unread lines, of which a long one counts as several."""
        for line in self.unread[self._measured :]:
            self._backlog += 1
            if isinstance(line, (Logprob, PromptLogprob)):
                self._backlog += (len(line.scores.top_ids) + len(line.scores.named_ids)) // _VALUES_PER_LINE
            elif type(line) is Live:
                self._backlog += len(line.ids) // _VALUES_PER_LINE
        self._measured = len(self.unread)
        return self._backlog

    def wake(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None and not reader.done():
            reader.set_result(None)

    def finish(self, failure: RequestError | None = None) -> None:
        self._handle = None  # which refers to the ticket, and would leave both to the cycle collector
        self._failure = failure
        self.wake()
