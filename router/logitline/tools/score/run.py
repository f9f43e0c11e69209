"""A whole run: skip what is done, score the rest a few rows at a time, and write them in order."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from logitline.tools.files.layout import Layout
from logitline.tools.files.ordered import run_in_order
from logitline.tools.files.output import check_apart
from logitline.tools.files.source import open_records
from logitline.tools.files.tally import Tally
from logitline.tools.score.backends import Backend
from logitline.tools.score.output import Options, open_output
from logitline.tools.score.rows import Failed, Row, Scored
from logitline.tools.score.scorer import Scorer


async def score_file(
    source: Path | Sequence[Path],
    target: Path,
    backend: AbstractAsyncContextManager[Backend],
    options: Options,
    *,
    concurrency: int,
    patience: float,
    layout: Layout | None = None,
) -> int:
    """Returns the number of bad rows. The files are checked before a model is loaded."""
    sources = [source] if isinstance(source, Path) else source
    check_apart(target, sources)
    with open_records(sources, layout or Layout()) as records, open_output(target, options) as output:
        rows = (Row(record, options.field) for record in records)
        tally = Tally("scoring")

        def finish(row: Row, result: Scored | Failed) -> None:
            output.append(row.output(result))
            if isinstance(result, Failed):
                tally.count(row.record, result.error)
            else:
                tally.count(row.record, None, len(result.token_ids))

        output.skip_finished(rows, lambda row, error: tally.count(row.record, error))
        async with backend as opened:
            scorer = Scorer(opened, options, patience, tally.say)
            output.begin(await scorer.start(output))
            with tally:
                await run_in_order(
                    rows,
                    scorer.score,
                    finish,
                    alone=scorer.score_alone,
                    concurrency=concurrency,
                    window=2 * concurrency,
                )
    return tally.bad
