"""What the HTTP routes and Engine need from a dialect."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Self, TypeVar

from logitline.core import Service
from logitline.core.cancellation import in_thread
from logitline.core.request import Delta, Fields, Request, in_dialect
from logitline.core.serving import Serving
from logitline.dialects.replies.deferred import json_parts, listed
from logitline.errors import RequestError

Result = TypeVar("Result")

# A few milliseconds of work. A larger body is read in a thread, so that other streams keep flowing.
SMALL_BODY = 8192


class Call(ABC):
    """One request in one dialect. It may be made on any thread, and is rendered on the event loop.

    Its replies and frames may defer their long lists: see replies/deferred.py.
    """

    schema: ClassVar[type]
    reply_schema: ClassVar[Any]
    multiplies_body: ClassVar[bool] = False  # a small body can still mean much tokenizing
    farewell: ClassVar[bytes] = b"data: [DONE]\n\n"

    request: Request
    stream = False

    @abstractmethod
    def __init__(self, service: Service, body: Any) -> None: ...

    @classmethod
    def read(cls, service: Service, body: Any) -> Self:
        try:
            return cls(service, body)
        except RequestError as error:
            raise in_dialect(error, cls.fields(body)) from None

    @staticmethod
    @abstractmethod
    def fields(body: Any) -> Fields:
        """Which field of this body stands for each internal key."""

    @abstractmethod
    def reply(self, deltas: list[Delta], serving: Serving) -> Any: ...

    def chunks(self, deltas: list[Delta], serving: Serving) -> Iterable[object]:
        """The frames of a stream for these events."""
        return ()

    def last_chunks(self, serving: Serving) -> Sequence[object]:
        return ()

    def failure(self, error: dict[str, Any]) -> object:
        """The last chunk of a stream that has failed."""
        return {"error": error}

    def frames(self, chunks: Iterable[Any]) -> Iterator[bytes]:
        for chunk in chunks:
            yield b"data: "
            yield from json_parts(chunk)
            yield b"\n\n"

    def _each(self, deltas: list[Delta], render: Callable[[Delta], Result]) -> list[Result]:
        """One result for each delta, as a list of a reply."""
        items = self.request.items
        positions = max([len(items[delta.item].ids) + len(delta.ids) for delta in deltas])
        return listed(
            len(deltas),
            positions * (self.request.width + 1),
            lambda some: [render(deltas[at]) for at in some],
        )


async def perform(large: bool, work: Callable[..., Result], *arguments: object) -> Result:
    return await in_thread(work, *arguments) if large else work(*arguments)


def new_id(prefix: str = "") -> str:
    return prefix + os.urandom(16).hex()
