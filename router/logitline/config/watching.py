"""Notices edits of the config file."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

_POLL_SECONDS = 0.25


class Edits:
    """Compares contents, because editors and Kubernetes replace a file in too many ways to watch for."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._announced = self._read()
        self._forced = asyncio.Event()

    def force(self) -> None:
        self._forced.set()

    async def __aiter__(self) -> AsyncIterator[None]:
        previous = self._announced
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._forced.wait(), _POLL_SECONDS)
            content = self._read()
            # Half a file may be a valid config, so an edit counts once it has stood for a whole poll.
            if self._forced.is_set() or content == previous != self._announced:
                self._forced.clear()
                self._announced = content
                yield
            previous = content

    def _read(self) -> bytes | None:
        try:
            return self._path.read_bytes()
        except OSError:
            return None
