"""What `logitline compare` keeps of two models' replies, and its sums over all rows."""

import heapq
import math
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from logitline.errors import StartupError
from logitline.tools.compare.divergence import Known, divergence
from logitline.tools.compare.report import Divergence, Model, Moved, Report
from logitline.tools.compare.statistics import BLOCK, Histogram, Mean
from logitline.tools.score.backends import About, Backend, Meta
from logitline.tools.score.rows import Row, Scored, perplexity_of
from logitline.tools.score.sheet import Columns, token_columns

_SAMPLE = "The 1234 naïve cats' toys,\n\tdon't  日本語 🙂"
_CONTEXT_TOKENS = 8
_PERCENTILES = {"50": 500, "90": 900, "99": 990, "99.9": 999}


class Compared(Scored, kw_only=True):
    """The inherited fields are the base's."""

    other_logprobs: list[float]
    kl: list[float]
    tail: list[float]
    best: list[str]
    other_best: list[str]


class Comparison:
    command = "compare"
    shape: type[Scored] = Compared

    def __init__(self, moved: int) -> None:
        self.kls, self.changes = Histogram(), Histogram()
        self._base_sum = self._other_sum = self._tails = 0.0
        self._loss, self._kl = Mean(), Mean()
        self._tokens = self._agreed = 0
        self._moved: list[tuple[float, int, Moved]] = []  # a heap, whose first is the next to go
        self._most_moved = moved

    async def prepare(self, models: Sequence[Backend], about: About) -> None:
        base, other = [await model.tokenize(prompt=_SAMPLE, add_special_tokens=False) for model in models]
        if base != other:
            raise _other_tokenizer("they give different ids for one text")

    def measure(self, replies: Sequence[Meta]) -> Columns:
        columns, others = map(token_columns, replies)
        for name, other_name in zip(columns["tokens"], others["tokens"], strict=True):
            if name != other_name:
                raise _other_tokenizer(f"one reads {name!r} where the other reads {other_name!r}")
        divergences = list(map(divergence, *map(_known, replies)))
        best, other_best = ([top[0][2] for top in reply.input_top_logprobs if top] for reply in replies)
        return columns | {
            "other_logprobs": others["token_logprobs"],
            "kl": [kl for kl, _ in divergences],
            "tail": [tail for _, tail in divergences],
            "best": best,
            "other_best": other_best,
        }

    def count(self, row: Row, sides: dict[str, dict[str, Any]]) -> None:
        def joined(name: str) -> list[Any]:
            return [value for scored in sides.values() for value in scored[name]]

        base, other, kls = joined("token_logprobs"), joined("other_logprobs"), joined("kl")
        losses = [before - after for before, after in zip(base, other, strict=True)]
        self._base_sum += math.fsum(base)
        self._other_sum += math.fsum(other)
        self._tails += math.fsum(joined("tail"))
        self._agreed += sum(map(str.__eq__, joined("best"), joined("other_best")))
        self._loss.add_row(losses)
        self._kl.add_row(kls)
        self.kls.add(kls)
        self.changes.add(-loss for loss in losses)
        for side, scored in sides.items():
            self._keep_most_moved(row, side, scored)
            self._tokens += len(scored["kl"])

    def _keep_most_moved(self, row: Row, side: str, scored: dict[str, Any]) -> None:
        at = count()
        for span in scored.get("spans") or [{"start": scored["start"], "count": len(scored["kl"])}]:
            for offset, index in zip(range(span["count"]), at, strict=False):
                least = self._moved[0][0] if len(self._moved) == self._most_moved else 0.0
                if (kl := scored["kl"][index]) <= least:
                    continue
                moved = Moved(
                    kl=kl,
                    file=row.record.file,
                    row=row.number,
                    side=side or None,
                    position=span["start"] + offset,
                    after="".join(scored["tokens"][index - min(offset, _CONTEXT_TOKENS) : index]),
                    token=scored["tokens"][index],
                    logprob=scored["token_logprobs"][index],
                    other_logprob=scored["other_logprobs"][index],
                    best=scored["best"][index],
                    other_best=scored["other_best"][index],
                )
                keep = heapq.heapreplace if least else heapq.heappush
                keep(self._moved, (kl, -self._tokens - index, moved))

    def report(
        self, names: Sequence[str], fingerprints: Sequence[str], top_k: int, rows: int, bad: int
    ) -> Report:
        tokens = self._tokens
        if not tokens:
            raise StartupError("no row could be scored, so there is nothing to compare")
        perplexities = (perplexity_of(total, tokens) for total in (self._base_sum, self._other_sum))
        base, other = map(Model, names, fingerprints, perplexities)
        ratio, error = math.exp(self._loss.value), self._loss.standard_error
        return Report(
            base=base,
            other=other,
            rows=rows,
            bad_rows=bad,
            tokens=tokens,
            perplexity_change=ratio - 1,
            perplexity_change_error=None if error is None else ratio * error,
            errors_over="rows" if self._loss.is_over_rows else f"blocks of {BLOCK} tokens",
            kl=Divergence(
                mean=self._kl.value,
                mean_error=self._kl.standard_error,
                percentiles={name: self.kls.percentile(share) for name, share in _PERCENTILES.items()},
                max=max(self.kls.counts),
                top_k=top_k,
                tail=self._tails / tokens,
            ),
            top1_agreement=self._agreed / tokens,
            moved=[moved for _, _, moved in sorted(self._moved, reverse=True)],
        )


def _known(reply: Meta) -> Iterator[Known]:
    """At each position, the logprobs of the top k and of the text's own token."""
    for own, top in zip(reply.input_token_logprobs, reply.input_top_logprobs, strict=True):
        if top:
            yield Known({token: value for value, token, _ in (*top, own) if value is not None}, top[-1][0])


def _other_tokenizer(sign: str) -> StartupError:
    return StartupError(f"the two models must have the same tokenizer, but {sign}")
