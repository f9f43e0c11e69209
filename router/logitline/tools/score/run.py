"""A whole run: skip what is done, score the rest a few rows at a time, and write them in order."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from logitline.tools.files.layout import Layout
from logitline.tools.files.ordered import run_in_order
from logitline.tools.files.output import check_apart
from logitline.tools.files.parquet_output import lines_for, write_parquet
from logitline.tools.files.source import open_records
from logitline.tools.files.tally import Tally
from logitline.tools.score.backends import Backend
from logitline.tools.score.forms import Forms
from logitline.tools.score.options import Options
from logitline.tools.score.output import FORMAT, Provenance, open_output
from logitline.tools.score.rows import Result, Row, sides_of
from logitline.tools.score.scorer import Job, Scorer
from logitline.tools.score.summary import Scoring, Summary

Models = AbstractAsyncContextManager[Sequence[Backend]]


class Run(Struct, frozen=True, kw_only=True):
    sources: Sequence[Path]
    layout: Layout
    options: Options
    concurrency: int
    patience: float

    async def write(
        self, target: Path, models: Models, job: Job, way_on: str | None = None
    ) -> tuple[Tally, Provenance]:
        """The files are checked before a model is loaded. `way_on` is advice for a run that has to stop."""
        check_apart(target, self.sources)
        lines = lines_for(target)
        check_apart(lines, self.sources)
        with (
            open_records(self.sources, self.layout, self._lacks) as records,
            open_output(lines, self.options, job.command) as output,
        ):
            forms, tally = Forms(self.options.columns, output.format), Tally("scoring")
            rows = (Row(record, self.options.field, forms) for record in records)

            def count(row: Row, result: dict[str, Any]) -> None:
                tally.count(row.record, result.get("error"))
                if sides := sides_of(result):
                    job.count(row, sides)

            def finish(row: Row, result: Result) -> None:
                output.append(row.output(result))
                count(row, msgspec.to_builtins(result))

            for row, result in output.finished(rows):
                count(row, result)
            async with models as opened:
                scorer = Scorer(opened, job, self.options, self.patience, tally)
                output.begin(provenance := await scorer.start(output, way_on))
                with tally:
                    await run_in_order(
                        rows,
                        scorer.score,
                        finish,
                        alone=scorer.score_alone,
                        concurrency=self.concurrency,
                        window=2 * self.concurrency,
                    )
            if lines != target:
                write_parquet(lines, target, self.options.field, self.sources, self.layout)
        return tally, provenance

    def _lacks(self, columns: list[str]) -> str | None:
        if (field := self.options.field) in columns:
            return f"`{field}` is the result's name: choose another with --field"
        return Forms(self.options.columns, FORMAT).lacks(columns)


async def score_files(run: Run, target: Path, backend: AbstractAsyncContextManager[Backend]) -> Summary:
    @asynccontextmanager
    async def models() -> AsyncIterator[Sequence[Backend]]:
        async with backend as opened:
            yield [opened]

    job = Scoring(run.options.top_k)
    tally, _ = await run.write(target, models(), job)
    summary = job.summary(tally.rows, tally.bad)
    tally.say(summary.line())
    return summary
