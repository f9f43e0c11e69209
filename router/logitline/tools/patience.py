"""Waiting for a server that is busy or has gone away."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from logitline.errors import REPLICA_FAILURE, RequestError, StartupError
from logitline.tools.client import UNREACHABLE, describe

Result = TypeVar("Result")

_PASSING = (429, 502, 503, 504)


class Patience:
    def __init__(self, seconds: float, say: Callable[[str], None]) -> None:
        self._seconds = seconds
        self._say = say
        self._has_said = False

    async def at_start(self, doing: str, call: Callable[[], Awaitable[Result]]) -> Result:
        """Any lasting error ends the run, and so at once does a server that is not there."""
        try:
            return await self._retry(call, UNREACHABLE)
        except RequestError as error:
            raise StartupError(f"cannot {doing}: {describe(error)}") from None

    async def for_row(self, call: Callable[[], Awaitable[Result]]) -> Result:
        """Raises the last RequestError. The death of replicas is not retried: it may be the row's doing."""
        return await self._retry(call, REPLICA_FAILURE)

    async def _retry(self, call: Callable[[], Awaitable[Result]], final_code: str) -> Result:
        deadline = None
        while True:
            try:
                return await call()
            except RequestError as error:
                deadline = deadline or time.monotonic() + self._seconds
                left = deadline - time.monotonic()
                if error.code == final_code or error.status not in _PASSING or left <= 0:
                    raise
                if not self._has_said:
                    self._has_said = True
                    self._say(f"retrying for up to {self._seconds:g} s: {describe(error)}")
            # Each pause is as long as all before it.
            await asyncio.sleep(min(max(self._seconds - left, 0.1), 5.0, left))
