"""A whole comparison: a run of `score` with two models, and then its report."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

from logitline.errors import StartupError
from logitline.tools.compare.comparison import Comparison
from logitline.tools.compare.models import Named, open_models
from logitline.tools.compare.report import Report
from logitline.tools.score.run import Run

_PICTURES = (".png", ".svg", ".pdf")


async def compare(
    run: Run, base: Named, other: Named, *, target: Path | None, plot: Path | None, moved: int
) -> Report:
    if plot and plot.suffix.lower() not in _PICTURES:
        raise StartupError(f"the plot's name must end with one of {', '.join(_PICTURES)}")
    if plot and not plot.parent.is_dir():
        raise StartupError(f"there is no folder {plot.parent} for the plot")
    job = Comparison(moved)
    with ExitStack() as stack:
        kept = target or Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="logitline-")), "rows.jsonl"
        )
        way_on = None if target else "With --output, a run can be resumed."
        tally, provenance = await run.write(kept, open_models(base, other), job, way_on)
    fingerprints = provenance.fingerprint.split(" and ")
    report = job.report([str(base), str(other)], fingerprints, run.options.top_k, tally.rows, tally.bad)
    if plot:
        from logitline.tools.compare.plot import draw

        try:
            draw(plot, report, job.kls, job.changes)
        except OSError as error:
            raise StartupError(f"{plot}: {error.strerror}") from None
    return report
