"""The result of one row, or of one side of it, as its windows come in. No I/O."""

import math
from collections import defaultdict
from typing import Any

from logitline.tools.files.records import BadRow
from logitline.tools.score.backends import Meta
from logitline.tools.score.rows import Scored, Span, perplexity
from logitline.tools.score.windows import Passage, Window

Columns = dict[str, list[Any]]  # each has an entry for every scored token


def token_columns(reply: Meta) -> Columns:
    entries = reply.input_token_logprobs
    return {
        "tokens": [text for _, _, text in entries],
        "token_logprobs": [logprob for logprob, _, _ in entries],
    }


class Sheet:
    def __init__(self) -> None:
        self._columns: Columns = defaultdict(list)
        self._spans: list[Span] = []

    def add(self, passage: Passage, window: Window, columns: Columns) -> None:
        for name, values in (columns | {"token_ids": passage.ids[window.start : window.end]}).items():
            self._columns[name] += values
        last = self._spans[-1] if self._spans else None
        if last and (last.start + last.count, last.message) == (window.start, passage.message):
            last.count = window.end - last.start
        else:
            self._spans.append(Span(window.start, window.end - window.start, 0.0, passage.message))

    def scored(self, shape: type[Scored]) -> Scored:
        logprobs, spans, before = self._columns["token_logprobs"], self._spans, 0
        if not spans:
            raise BadRow("each token to be scored begins a window, so it has no logprob: lower --stride")
        for span in spans:
            span.sum = math.fsum(logprobs[before : before + span.count])
            before += span.count
        fields: dict[str, Any] = self._columns
        return shape(
            start=spans[0].start,
            sum=math.fsum(logprobs),
            perplexity=perplexity(logprobs),
            spans=spans if len(spans) > 1 or spans[0].message else None,
            **fields,
        )
