"""Progress and bad rows, on stderr."""

import os
import time
from typing import Self, TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from logitline.tools.score.rows import Row

_LOG_SECONDS = 10.0


class Tally:
    """A bar on a terminal, and otherwise a line now and then."""

    def __init__(self, source: TextIO) -> None:
        self.rows = self.bad = self.tokens = 0
        self._source = source
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
        self._bar = Progress(*columns, console=self._console, transient=True)
        self._size = os.fstat(source.fileno()).st_size if source.seekable() else 0
        self._task = self._bar.add_task("scoring", total=self._size or None)
        self._read = 0
        self._started = self._logged = time.monotonic()

    def __enter__(self) -> Self:
        self._started = self._logged = time.monotonic()
        self._bar.reset(self._task, completed=self._read)
        if self.rows:
            self.say(f"resuming after {self.rows} rows")
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()
        self.say(self._summary())

    def say(self, text: str) -> None:
        self._console.print(text)

    def count(self, row: Row, error: str | None, tokens: int = 0) -> None:
        self.rows += 1
        self.tokens += tokens
        self._read += row.size
        if error is not None:
            self.bad += 1
            self.say(f"{self._source.name}:{row.number}: {error}")
        if self._console.is_terminal:
            self._bar.update(self._task, completed=self._read, description=self._summary())
        elif time.monotonic() - self._logged >= _LOG_SECONDS:
            self._logged = time.monotonic()
            self.say(self._summary() + (f", {min(self._read / self._size, 1):.0%}" if self._size else ""))

    def _summary(self) -> str:
        rate = self.tokens / max(time.monotonic() - self._started, 1e-3)
        return f"{self.rows} rows, {self.bad} bad, {rate:.0f} tokens/s"
