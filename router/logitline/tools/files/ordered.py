"""Work on many rows at once, and finish them in the order of the input."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

Row = TypeVar("Row")
Result = TypeVar("Result")


async def run_in_order(
    rows: Iterator[Row],
    work: Callable[[Row], Awaitable[Result | None]],
    finish: Callable[[Row, Result], None],
    *,
    alone: Callable[[Row], Awaitable[Result]],
    concurrency: int,
    window: int,
) -> None:
    """`concurrency` rows are worked on, and up to `window` are held, so one slow row does not idle the rest.

    Where `work` gives None, `alone` is called for that row while no other is open. An error, also one of the
    input, is raised in its row's turn, when all rows before it are finished.
    """
    held: deque[tuple[Row, asyncio.Future[Result | None]]] = deque()
    running: set[asyncio.Future[Result | None]] = set()
    changed = asyncio.Event()
    unreadable: Exception | None = None
    is_troubled = False

    def settle(task: asyncio.Future[Result | None]) -> None:
        nonlocal is_troubled
        running.discard(task)
        is_troubled |= not task.cancelled() and task.exception() is not None
        changed.set()

    try:
        while True:
            while held and held[0][1].done():
                row, task = held.popleft()
                running.discard(task)  # its callback may still be waiting for its turn
                if (result := task.result()) is None:
                    if running:
                        await asyncio.wait(running)
                    result = await alone(row)
                finish(row, result)
            while len(running) < concurrency and len(held) < window and not (unreadable or is_troubled):
                try:
                    row = next(rows)
                except StopIteration:
                    break
                except Exception as error:
                    unreadable = error
                    break
                task = asyncio.ensure_future(work(row))
                task.add_done_callback(settle)
                running.add(task)
                held.append((row, task))
            if not held:
                break
            changed.clear()
            await changed.wait()
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
    if unreadable:
        raise unreadable
