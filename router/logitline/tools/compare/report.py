"""The result of a comparison, and its tables."""

import math

from msgspec import Struct

from logitline.tools.tables import print_table


class Model(Struct):
    name: str
    fingerprint: str
    perplexity: float | None


class Divergence(Struct, kw_only=True):
    """KL(base || other) of a position, in nats."""

    mean: float
    mean_error: float | None
    percentiles: dict[str, float]
    max: float
    top_k: int
    tail: float  # the base's mean probability in it
    tail_rule: str = (
        "a lower bound: the tokens that are not in both top k are taken to agree as far as they can"
    )


class Moved(Struct, kw_only=True):
    kl: float
    file: str
    row: int
    side: str | None  # of a preference
    position: int
    after: str  # the scored tokens just before
    token: str
    logprob: float
    other_logprob: float
    best: str
    other_best: str


class Report(Struct, kw_only=True):
    base: Model
    other: Model
    rows: int
    bad_rows: int
    tokens: int
    perplexity_change: float  # 0.01 is one percent more
    perplexity_change_error: float | None
    errors_over: str
    kl: Divergence
    top1_agreement: float
    moved: list[Moved]

    def change(self) -> str:
        return _with_error(f"{self.perplexity_change:+.2%}", self.perplexity_change_error, ".2%")


def show(report: Report) -> None:
    kl = report.kl
    print(f"base:  {report.base.name}\nother: {report.other.name}")
    print_table(
        [f"{report.tokens} tokens in {report.rows - report.bad_rows} rows", ""],
        [
            ["Perplexity, base", f"{report.base.perplexity or math.inf:.4f}"],
            ["Perplexity, other", f"{report.other.perplexity or math.inf:.4f}"],
            ["Change", report.change()],
            ["KL, mean", _with_error(f"{kl.mean:.3g}", kl.mean_error, ".2g")],
            *([f"KL, percentile {name}", f"{value:.3g}"] for name, value in kl.percentiles.items()),
            ["KL, largest", f"{kl.max:.3g}"],
            ["Top-1 agreement", f"{math.floor(report.top1_agreement * 1e4) / 100:.2f}%"],  # 100 means all
        ],
    )
    print(f"± is a standard error, over {report.errors_over}. KL is in nats, and a lower bound: the tokens")
    print(f"that are not in both top {kl.top_k}, which hold {kl.tail:.1%} of the base's probability,")
    print("are taken to agree as far as they can.")
    if report.moved:
        has_shards = len({moved.file for moved in report.moved}) > 1
        print_table(
            ["Moved most", "Position", "KL", "Text", "Its probability", "Best token"],
            (_cells(moved, has_shards) for moved in report.moved),
        )


def _cells(moved: Moved, with_file: bool) -> list[str]:
    place = f"{moved.file}:{moved.row}" if with_file else f"row {moved.row}"
    return [
        f"{place} {moved.side or ''}".strip(),
        str(moved.position),
        f"{moved.kl:.3g}",
        f"{_visible(moved.after[-24:])}[{_visible(moved.token)}]",
        f"{math.exp(moved.logprob):.2g} → {math.exp(moved.other_logprob):.2g}",
        " → ".join(f"[{_visible(token)}]" for token in dict.fromkeys((moved.best, moved.other_best))),
    ]


def _visible(text: str) -> str:
    """A row's text must not steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _with_error(value: str, error: float | None, form: str) -> str:
    return value if error is None else f"{value} ± {error:{form}}"
