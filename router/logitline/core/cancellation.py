"""Work on a thread that ends when the task that waits for it is cancelled."""

import asyncio
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

Result = TypeVar("Result")

_abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


async def in_thread(work: Callable[..., Result], *arguments: object) -> Result:
    abandoned = threading.Event()

    def run() -> Result:
        _abandoned.set(abandoned)  # in the thread's own copy of the context
        return work(*arguments)

    try:
        return await asyncio.to_thread(run)
    finally:
        abandoned.set()


def stop_if_cancelled() -> None:
    """A thread cannot be interrupted, so long work calls this between its parts."""
    if (abandoned := _abandoned.get()) is not None and abandoned.is_set():
        raise asyncio.CancelledError
