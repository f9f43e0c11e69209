"""One request while the fleet serves it."""

from collections.abc import AsyncIterator

from logitline.core.assemble import Assembler
from logitline.core.request import Delta, Request, Usage, in_dialect
from logitline.core.vocabulary import Vocabulary
from logitline.errors import RequestError
from logitline.fleet import Segment, Ticket, segments


class Serving:
    """Use it in a `with` block: leaving the block frees whatever is still running."""

    def __init__(
        self, request: Request, ticket: Ticket, vocabulary: Vocabulary, running: set["Serving"]
    ) -> None:
        self._request = request
        self._ticket = ticket
        self._assembler = Assembler(request, vocabulary)
        self._running = running

    def __enter__(self) -> "Serving":
        self._running.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._running.discard(self)
        self._ticket.close()

    @property
    def fingerprint(self) -> str:
        return self.fingerprint_of(0)

    def fingerprint_of(self, item: int) -> str:
        """Like `weight_version`, it is what the request started under. It covers the item's adapter."""
        return self._ticket.bindings[0].fingerprint_with(self._request.items[item].params.adapter)

    @property
    def changed_weights(self) -> bool:
        """Whether some token may be of other weights than the request started under."""
        return len(self._ticket.bindings) > 1

    def versions(self, choice: int, tokens: int | None = None) -> list[Segment]:
        """Of so many tokens, or of all that the choice has."""
        slot, item, count = self._assembler.origin(choice)
        return segments(self._ticket.bindings, slot, item.params.adapter, count if tokens is None else tokens)

    @property
    def weight_version(self) -> str:
        return self._ticket.weight_version

    def usage(self) -> Usage:
        return self._assembler.usage()

    async def stream(self) -> AsyncIterator[list[Delta]]:
        while await self._advance():
            if deltas := self._assembler.take():
                yield deltas

    async def collect(self) -> list[Delta]:
        """The same stream, taken once at its end: one Delta for each choice."""
        while not self._ticket.exhausted and await self._advance():
            pass
        return self._assembler.take()

    def abort(self, name: str) -> bool:
        """End the items of that name, which keep their partial output. Returns whether there were any."""
        slots = self._assembler.abort(name)
        for slot in slots:
            self._ticket.stop(slot)
        return bool(slots)

    async def _advance(self) -> bool:
        try:
            lines = await anext(self._ticket)
        except StopAsyncIteration:
            return False
        except RequestError as error:
            raise in_dialect(error, self._request.fields) from None
        for slot in self._assembler.feed(lines):
            self._ticket.stop(slot)
        return True
