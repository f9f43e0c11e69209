"""Progress and bad rows, on stderr."""

import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from logitline.tools.files.records import Record

_LOG_SECONDS = 10.0


class Tally:
    """A bar on a terminal, and otherwise a line now and then. Finished rows are counted before entry."""

    def __init__(self, doing: str) -> None:
        self.rows = self.bad = self.tokens = 0
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
        self._bar = Progress(*columns, console=self._console, transient=True)
        self._task = self._bar.add_task(doing, total=None)
        self._done: float | None = None
        self._started = self._logged = time.monotonic()

    def __enter__(self) -> Self:
        self._started = self._logged = time.monotonic()
        self._bar.reset(self._task)
        self._bar.update(self._task, completed=self._done)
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

    def count(self, record: Record, error: str | None, tokens: int = 0) -> None:
        self.rows += 1
        self._done = record.done
        if error is not None:
            self.bad += 1
            self.say(f"{record.place}: {error}")
        self.advance(tokens)

    def advance(self, tokens: int) -> None:
        """Also for the tokens of a row that is not finished."""
        self.tokens += tokens
        if self._console.is_terminal:
            total = None if self._done is None else 1
            self._bar.update(self._task, total=total, completed=self._done, description=self._summary())
        elif time.monotonic() - self._logged >= _LOG_SECONDS:
            self._logged = time.monotonic()
            self.say(self._summary() + ("" if self._done is None else f", {self._done:.0%}"))

    def _summary(self) -> str:
        rate = self.tokens / max(time.monotonic() - self._started, 1e-3)
        return f"{self.rows} rows, {self.bad} bad, {rate:.0f} tokens/s"
