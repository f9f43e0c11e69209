"""A whole run: skip what is done, score the rest a few rows at a time, and write them in order."""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from itertools import islice
from pathlib import Path
from typing import TextIO

from logitline.errors import StartupError
from logitline.tools.score.backends import Backend
from logitline.tools.score.output import Options, Output, open_output
from logitline.tools.score.rows import Failed, Row, Scored, read_rows
from logitline.tools.score.scorer import Scorer
from logitline.tools.score.tally import Tally


async def score_file(
    source: Path,
    target: Path,
    backend: AbstractAsyncContextManager[Backend],
    options: Options,
    *,
    concurrency: int,
    patience: float,
) -> int:
    """Returns the number of bad rows. The files are checked before a model is loaded."""
    if str(source) == "-":
        raise StartupError("to read standard input, give /dev/stdin in the place of -")
    try:
        with source.open(encoding="utf-8", errors="surrogateescape") as file:
            rows = read_rows(_text_lines(file), options.field)
            with open_output(target, options) as output:
                tally = Tally(file)
                output.skip_finished(rows, tally.count)
                async with backend as opened:
                    scorer = Scorer(opened, options, patience, tally.say)
                    output.begin(await scorer.start(output))
                    with tally:
                        await _score_in_order(rows, scorer, output, tally, concurrency)
    except OSError as error:
        raise StartupError(f"{error.filename or target}: {error.strerror}") from None
    return tally.bad


def _text_lines(file: TextIO) -> Iterator[str]:
    first = file.readline()
    if "\0" in first:
        raise StartupError(f"{file.name} is not UTF-8 text: unpack it, or save it as UTF-8 and not UTF-16")
    if first.removeprefix("\ufeff").lstrip().startswith("["):
        raise StartupError(f"{file.name} is a JSON array: write one row a line, as `jq -c '.[]'` does")
    yield first
    yield from file


async def _score_in_order(
    rows: Iterator[Row], scorer: Scorer, output: Output, tally: Tally, concurrency: int
) -> None:
    window: deque[tuple[Row, asyncio.Task[Scored | Failed | None]]] = deque()
    try:
        while True:
            for row in islice(rows, concurrency - len(window)):
                window.append((row, asyncio.create_task(scorer.score(row))))
            if not window:
                return
            row, task = window.popleft()
            if (result := await task) is None:
                if window:
                    await asyncio.wait([other for _, other in window])
                result = await scorer.score_alone(row)
            output.append(row.output(result))
            if isinstance(result, Failed):
                tally.count(row, result.error)
            else:
                tally.count(row, None, len(result.token_ids))
    finally:
        for _, task in window:
            task.cancel()
        await asyncio.gather(*(task for _, task in window), return_exceptions=True)
