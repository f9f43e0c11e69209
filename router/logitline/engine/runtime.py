"""An event loop on a thread of its own, so that Engine works whether or not the caller has one."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from logitline.config import Config
from logitline.config.pinning import Pins
from logitline.core import Service
from logitline.errors import RequestError
from logitline.fleet import Fleet

Result = TypeVar("Result")


class Runtime:
    def __init__(self, config: Config) -> None:
        config = Pins(config).applied_to(config)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="logitline", daemon=True)
        self._thread.start()
        self._closed = False
        self._fleet = Fleet(config)
        try:
            self.run(self._fleet.start())
            self.service = Service(self._fleet)
            self.run(self.service.introduce_tokenizer())
            self.run(self._fleet.wait_ready())
        except BaseException:
            self.close()
            raise

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        future = self._submit(work)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, this frees the slots

    async def run_async(self, work: Coroutine[Any, Any, Result]) -> Result:
        return await asyncio.wrap_future(self._submit(work))

    def iterate(self, source: AsyncGenerator[list[Result], None]) -> Iterator[Result]:
        try:
            while batch := self.run(_next(source)):
                yield from batch
        finally:
            self._abandon(source)

    async def iterate_async(self, source: AsyncGenerator[list[Result], None]) -> AsyncGenerator[Result, None]:
        try:
            while batch := await self.run_async(_next(source)):
                for result in batch:
                    yield result
        finally:
            self._abandon(source)

    def close(self) -> None:
        if threading.current_thread() is self._thread:
            # The garbage collector may drop an Engine here, and the loop cannot wait for itself.
            threading.Thread(target=self.close).start()
            return
        self._closed = True
        asyncio.run_coroutine_threadsafe(self._wind_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _wind_down(self) -> None:
        await self._fleet.close()
        # Closing the fleet fails the calls that are still open, and their callers must hear of it.
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=5)

    def _submit(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        if self._closed:
            work.close()
            raise RequestError("This Engine has been shut down.", status=503, code="shutdown")
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _abandon(self, source: AsyncGenerator[Any, None]) -> None:
        if not self._closed:
            self._submit(_close(source))


async def _next(source: AsyncGenerator[list[Result], None]) -> list[Result]:
    return await anext(source, [])


async def _close(source: AsyncGenerator[Any, None]) -> None:
    # One that is running has just been cancelled, and ends by itself.
    if not getattr(source, "ag_running", False):
        await source.aclose()
