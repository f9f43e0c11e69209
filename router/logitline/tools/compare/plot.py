"""How a comparison's positions are spread, as a picture."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from logitline.tools.compare.report import Report
from logitline.tools.compare.statistics import Histogram

_BINS = 61
_LEAST_KL = 1e-12
_INK, _MARK = "#3b6ea5", "#b3462c"
# Without these, each file would have another date and other names for its shapes.
_UNDATED: dict[str, dict[str, None]] = {"png": {}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}


def draw(path: Path, report: Report, kls: Histogram, changes: Histogram) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    _draw_divergence(left, report, kls)
    _draw_changes(right, report, changes)
    for axes in left, right:
        axes.set_ylabel("positions")
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{report.other.name} against {report.base.name}", parse_math=False, wrap=True)
    kind = path.suffix[1:].lower()
    with matplotlib.rc_context({"svg.hashsalt": "logitline"}):
        figure.savefig(path, format=kind, dpi=130, metadata=_UNDATED[kind])


def _draw_divergence(axes: Axes, report: Report, kls: Histogram) -> None:
    axes.set_title(f"Mean KL {report.kl.mean:.3g}, top-1 agreement {report.top1_agreement:.1%}")
    axes.set_xlabel(f"KL in nats (a lower bound, from the top {report.kl.top_k})")
    if report.kl.max <= _LEAST_KL:
        axes.text(0.5, 0.5, f"at most {report.kl.max:g} at every position", ha="center")
        return
    # The lowest bar also holds all that is below it.
    low = min(max(kls.percentile(5), _LEAST_KL), report.kl.max / 100)
    values, counts = zip(*kls.counts.items(), strict=True)
    bins = np.geomspace(low, report.kl.max, _BINS).tolist()
    axes.hist(np.clip(values, bins[0], bins[-1]), bins, weights=counts, color=_INK)
    axes.set_xscale("log")
    for name, style in ("50", "-"), ("99", "--"):
        value = report.kl.percentiles[name]
        axes.axvline(max(value, low), color=_MARK, linestyle=style, label=f"percentile {name}: {value:.3g}")
    axes.legend(frameon=False, loc="upper left")


def _draw_changes(axes: Axes, report: Report, changes: Histogram) -> None:
    axes.set_title(f"Perplexity {report.change()}")
    axes.set_xlabel("logprob of the text's token, other minus base")
    values, counts = zip(*changes.counts.items(), strict=True)
    reach = max(map(abs, values)) or 1.0
    axes.hist(values, _BINS, range=(-reach, reach), weights=counts, color=_INK, log=True)
