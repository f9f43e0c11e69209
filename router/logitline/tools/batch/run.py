"""A whole run: skip what is done, check that it would come out the same, and send the rest."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractAsyncContextManager, closing
from pathlib import Path

from msgspec import Struct

from logitline.errors import StartupError
from logitline.tools.backends import Poster
from logitline.tools.batch import routes
from logitline.tools.batch.rows import Options, Request, Result, Row, read_rows, result_in
from logitline.tools.batch.sender import Sender
from logitline.tools.client import error_message
from logitline.tools.files.layout import Layout
from logitline.tools.files.ordered import run_in_order
from logitline.tools.files.output import check_apart, open_resumable
from logitline.tools.files.source import open_records
from logitline.tools.files.tally import Tally
from logitline.tools.patience import Patience

FORMAT = 1

# Rows that are held for each that is open. A reply may be so many times longer than most and idle no slot.
_HELD = 32


class Side(Struct, frozen=True, forbid_unknown_fields=True):
    format: int
    batch: Options


class Samples:
    """For each route and model, the last row that succeeded. It shows what the output was made with."""

    def __init__(self) -> None:
        self.latest: dict[tuple[str, Hashable], tuple[Row, Result]] = {}
        self._fingerprints: dict[Hashable, frozenset[str]] = {}

    def add(self, row: Row, result: Result) -> None:
        """Ends the run if the row's model has other weights than before."""
        if not isinstance(row.task, Request) or not result.response or result.problem:
            return
        model, now = routes.model_of(row.task.body), routes.fingerprints(result.response.body)
        if (before := self._fingerprints.setdefault(model, now)) != now:
            raise StartupError(
                f"at {row.record.place}, the fingerprint changed from {', '.join(sorted(before))} to "
                f"{', '.join(sorted(now))}. The rows so far are kept: resume on the first model."
            )
        self.latest[row.task.url, model] = row, result


async def run_batch(
    sources: Sequence[Path],
    target: Path,
    backend: AbstractAsyncContextManager[Poster],
    options: Options,
    *,
    layout: Layout,
    concurrency: int,
    patience: float,
) -> int:
    """Returns the number of bad rows. The files are checked before a model is loaded."""
    check_apart(target, sources)
    with (
        open_records(sources, layout) as records,
        closing(read_rows(records, options)) as rows,
        open_resumable(target, "batch", Side, FORMAT) as output,
    ):
        if output.earlier and (old := output.earlier.batch) != options:
            flags = f"--seed {old.seed} and {'with' if old.ignore_model else 'without'} --ignore-model"
            raise output.refusal(f"was begun with {flags}: give the same options")
        tally, samples = Tally("running"), Samples()

        def finish(row: Row, result: Result) -> None:
            samples.add(row, result)
            output.append(result.line())
            tokens = routes.output_tokens(result.response.body) if result.response else 0
            tally.count(row.record, _report(result), tokens)

        for row, result in output.finished(rows, result_in):
            samples.add(row, result)
            tally.count(row.record, _report(result))
        async with backend as opened:
            sender = Sender(opened, Patience(patience, tally.say))
            await sender.check()
            # A fingerprint covers neither the template nor the defaults of the server's config.
            for row, result in samples.latest.values():
                if (await sender.send_alone(row)).line() != result.line():
                    raise output.refusal(
                        f"has another result for {row.record.place} than that row now gets: "
                        "resume with the model, adapters, config and `template_date` that it was begun with"
                    )
            output.begin(Side(FORMAT, options))
            with tally:
                await run_in_order(
                    rows,
                    sender.send,
                    finish,
                    alone=sender.send_alone,
                    concurrency=concurrency,
                    window=_HELD * concurrency,
                )
    return tally.bad


def _report(result: Result) -> str | None:
    if result.problem is None:
        return None
    is_unknown = result.response and result.response.status_code == 404
    return error_message(result.problem) + (" (see --ignore-model)" if is_unknown else "")
