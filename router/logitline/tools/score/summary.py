"""What `logitline score` keeps of each reply, and the figures that it ends with."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from logitline.tools.score.backends import About, Backend, Meta
from logitline.tools.score.rows import Row, Scored, perplexity_of
from logitline.tools.score.sheet import Columns, token_columns

_BYTES, _UNNAMED = "bytes:\\x", "token_id:"  # see docs/logprobs.md


class Summary(Struct):
    rows: int
    bad_rows: int
    tokens: int
    bytes: int
    sum: float
    perplexity: float | None
    bits_per_byte: float | None

    def line(self) -> str:
        figures = {"perplexity {:.4f}": self.perplexity, "{:.4f} bits per byte": self.bits_per_byte}
        known = [form.format(value) for form, value in figures.items() if value is not None]
        return ", ".join([f"{self.tokens} tokens", *known])


class Scoring:
    command = "score"
    shape = Scored

    def __init__(self, top_k: int) -> None:
        self._top_k = top_k
        self._sum = 0.0
        # By name, since finished rows are counted before a model can say which tokens are special.
        self._tokens: Counter[str] = Counter()
        self._special: frozenset[str] = frozenset()

    async def prepare(self, models: Sequence[Backend], about: About) -> None:
        self._special = frozenset(about.all_special_tokens)

    def measure(self, replies: Sequence[Meta]) -> Columns:
        columns = token_columns(replies[0])
        if self._top_k:
            tops = [top or [] for top in replies[0].input_top_logprobs]
            columns["top_ids"] = [[token for _, token, _ in top] for top in tops]
            columns["top_logprobs"] = [[logprob for logprob, _, _ in top] for top in tops]
        return columns

    def count(self, row: Row, sides: dict[str, dict[str, Any]]) -> None:
        for scored in sides.values():
            self._sum += scored["sum"]
            self._tokens.update(scored["tokens"])

    def summary(self, rows: int, bad_rows: int) -> Summary:
        tokens = self._tokens.total()
        size = sum(_size(name) * count for name, count in self._tokens.items() if name not in self._special)
        bits = -self._sum / math.log(2) / size if size else None
        return Summary(rows, bad_rows, tokens, size, self._sum, perplexity_of(self._sum, tokens), bits)


def _size(name: str) -> int:
    if name.startswith(_BYTES):
        return name.count("\\x")
    return 0 if name.startswith(_UNNAMED) else len(name.encode())
